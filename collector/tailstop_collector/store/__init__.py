"""Where spans and runs are kept, and how they are read back."""

from tailstop_collector.store.store import Store

__all__ = ["Store"]
