"""What a Python application touches: runs, agents and tools, and the driving of the guard in its process."""
