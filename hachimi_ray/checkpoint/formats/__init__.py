"""Reads weights from a diffusers folder, a single file or a pickle."""
