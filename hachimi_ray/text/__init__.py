"""Turning prompts into windows of token ids."""
