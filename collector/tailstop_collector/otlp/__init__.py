"""OTLP in all its encodings and transports, turned into plain spans."""
