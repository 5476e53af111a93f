"""The store of a fleet: a ClickHouse server that any number of collectors write."""
