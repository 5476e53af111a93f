"""The pages that people look at. They know the collector through its HTTP API alone."""
