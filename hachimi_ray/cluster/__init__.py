"""Starts, joins and sizes a Ray cluster, for both the batch job and the server."""
