"""Dialects: the ways in which different tools read the same prompt."""
