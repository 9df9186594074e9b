"""One module for each API: how to read its events and usage, and how to word an error in it."""
