"""Opening the checkpoint of a family that a `Blueprint` describes, which is every family but SDXL."""
