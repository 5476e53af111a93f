"""What a Python application touches."""
