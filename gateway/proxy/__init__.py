"""The data path, from a client's socket to a replica's and back."""
