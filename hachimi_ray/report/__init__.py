"""Describes a store's contents as text, as JSON and as an HTML page."""
