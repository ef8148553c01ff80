"""Calibrates a quantized encoder, measures its error, and saves it as a folder."""
