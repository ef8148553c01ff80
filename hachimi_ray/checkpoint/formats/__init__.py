"""The files that hold weights, and what their names and keys tell."""
