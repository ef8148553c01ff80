"""Writes a store's embeddings in the file formats that trainers read."""
