"""The HTTP API: routes, request schemas, limits and replies."""
