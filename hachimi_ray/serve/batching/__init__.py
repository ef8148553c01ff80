"""Turns concurrent requests into batches: the tokenizing and encoding queues, and the cache."""
