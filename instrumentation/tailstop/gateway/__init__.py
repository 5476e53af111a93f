"""The guard as an HTTP proxy, for programs in any language."""
