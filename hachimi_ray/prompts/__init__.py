"""Turning input files into rows of prompts. `sources` finds the files, and `read` reads and checks them."""
