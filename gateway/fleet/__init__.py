"""Which replicas exist, whether they are healthy, and how loaded they are."""
