"""Scripts that measure Tailstop. Run one with `python -m benchmarks.NAME` from the repository's root."""
