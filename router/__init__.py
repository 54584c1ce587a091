"""Internal: HTTP APIs, text handling, routes and scheduling."""
