"""Who may send what, and how much: keys, tenants and rate limits."""
