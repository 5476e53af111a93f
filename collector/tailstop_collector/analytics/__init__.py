"""Questions about many runs, asked of the store."""
