"""The pages. Each one's `show` draws it."""
