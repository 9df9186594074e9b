"""Experiments on live traffic: their life cycle, their state in Redis, and the command that drives them."""
