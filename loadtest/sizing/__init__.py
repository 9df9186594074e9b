"""What a model needs of a GPU under vLLM, worked out from its config.json."""
