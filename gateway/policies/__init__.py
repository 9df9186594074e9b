"""The routing policies: the published ones, one a file, `slack`, and other people's."""
