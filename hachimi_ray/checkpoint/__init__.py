"""Finding, checking and reading the text encoders and tokenizers of a model of any family."""
