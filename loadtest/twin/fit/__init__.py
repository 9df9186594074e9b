"""Fitting a profile to measured requests."""
