"""The store: shards of windows, the tables that place rows in them, and manifests."""
