"""Finding, checking and reading SDXL's text encoders and tokenizers."""
