"""Brings a checkpoint from the Hugging Face hub or object storage to this node."""
