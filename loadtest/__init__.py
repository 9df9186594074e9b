"""The load tester, the twin, and the studies built on them."""
