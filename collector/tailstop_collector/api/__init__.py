"""The HTTP API. Each file with a `router` is mounted under /api/v1."""
