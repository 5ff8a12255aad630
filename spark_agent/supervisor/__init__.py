"""The loop that joins policy and adapters, and its API."""
