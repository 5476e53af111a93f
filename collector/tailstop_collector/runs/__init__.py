"""From spans to runs: which run each belongs to, its events in order, and what the meter says of them."""
