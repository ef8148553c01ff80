"""The store: a folder of embeddings on a local disk or in object storage.

The modules here define its format. Shards hold the encoded windows, tables map rows and keys to positions in the
shards, and a manifest lists the tables of one version. `read` has the readers, and `write` has what changes a store.
"""
