"""What a store holds, for people: as text, as JSON and as a page."""
