"""Simulated agents, some of which go wrong."""
