"""What a process needs in order to change a store."""
