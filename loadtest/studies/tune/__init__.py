"""From a model, some GPUs and a workload to the best deployment, searched in the twin."""
