"""A store's embeddings in the files that trainers read: one module a format."""
