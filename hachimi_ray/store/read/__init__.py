"""Reading a store: its rows, its windows, and the torch dataset that combines them."""
