"""Functions from a Polars frame to an Altair chart."""
