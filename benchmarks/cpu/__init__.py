"""What a gateway costs: CPU for each token and each request, added latency, and memory for each stream."""
