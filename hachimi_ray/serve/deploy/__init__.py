"""Runs the API on Ray Serve: replicas, their placement, and the proxy."""
