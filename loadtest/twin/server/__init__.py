"""The engine model behind the HTTP routes of vLLM, in real time."""
