"""Reads a store: its rows, its windows, and both together as a torch dataset."""
