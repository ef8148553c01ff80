"""People's files as rows of prompts, one module an input format."""
