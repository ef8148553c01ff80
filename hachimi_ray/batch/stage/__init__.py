"""The Ray Data stage that encodes windows on a pool of actors."""
