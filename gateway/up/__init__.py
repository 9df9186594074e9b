"""`weir up`: vLLM on this machine's GPUs, kept running, behind a gateway."""
