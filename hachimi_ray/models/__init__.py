"""The neural networks that encode text."""
