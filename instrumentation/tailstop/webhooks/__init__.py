"""Putting an event on the wire. The ledger decides which, and when."""
