"""What the policies do to a request, and how they read a tool's arguments. The guard decides when they apply."""
