"""Calibrating an autoscaler: a search on a rate-level model, which the twin calibrates and then checks."""
