"""The configuration file: its keys, how it is read, and how flags combine with it."""
