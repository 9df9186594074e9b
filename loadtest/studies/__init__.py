"""The operator's questions, one module each."""
