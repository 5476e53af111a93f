"""The guard before an MCP server."""
