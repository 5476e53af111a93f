"""One file, or folder, for each page. Its `show` draws it."""
