"""Steps go in, facts and verdicts come out. Nothing here does I/O or reads a clock."""
