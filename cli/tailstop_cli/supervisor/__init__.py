"""Runs any program as one run, and ends it when the run is killed."""
