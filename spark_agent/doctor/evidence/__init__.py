"""What the checks read: one file a source."""
