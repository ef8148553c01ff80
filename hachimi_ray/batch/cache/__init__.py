"""`hachimi cache`: `extract` and `export`, with their arguments derived from a trainer's config."""
