"""A model of vLLM, served over HTTP or run in virtual time."""
