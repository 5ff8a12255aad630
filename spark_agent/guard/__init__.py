"""The guard process: sample, judge, kill. Read main.py, then loop.py; docs/guard.md says how it decides."""
