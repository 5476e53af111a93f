"""The policies that can stop a tool: states, safe writes, approvals and repeats. Every guard of tools uses these."""
