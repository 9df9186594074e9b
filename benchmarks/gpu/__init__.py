"""weir before real vLLM on one GPU."""
