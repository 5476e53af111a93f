"""The OTLP receivers and the HTTP API. `app` mounts the routes."""
