"""Turning the launches that owners already have into worker files. Importing runs nothing."""
