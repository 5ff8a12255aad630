"""One model across several Sparks: the head that owns the group, and the ranks that its peers run."""
