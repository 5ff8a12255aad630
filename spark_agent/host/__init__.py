"""Reading and setting the machine."""
