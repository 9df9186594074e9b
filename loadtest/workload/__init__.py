"""What to send and when: traces, named workloads, arrivals and prompts."""
