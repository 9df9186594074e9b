"""A window of request logs: `logbook` reads it, `review` sums it up, and `excerpt` makes a trace of it."""
