"""Online serving: the HTTP API, and its deployment on Ray Serve."""
