"""The checks: one file a family. Thresholds are owners' reports, and each says of what."""
