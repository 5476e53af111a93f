"""Receives spans, judges the runs that no guard has seen, stores both and answers questions about them."""
