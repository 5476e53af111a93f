"""The default store: files in the home, which one collector owns."""
