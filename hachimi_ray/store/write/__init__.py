"""Changing a store: the writer's lock, the version and encoder that a run builds on, and garbage collection."""
