"""What the tests and the benchmarks both run on: prompts, random and trained models, and an S3 server."""
