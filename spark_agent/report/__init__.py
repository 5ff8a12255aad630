"""What the agent tells the outside."""
