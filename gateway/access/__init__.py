"""Who may send what, and how much: keys, tenants, rate limits and budgets."""
