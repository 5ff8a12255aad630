"""The schema of settings and worker files, and their loading."""
