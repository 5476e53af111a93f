"""Trace every step of an agent, and stop the runs that go on too long."""
