"""Requests through real gateways while they, their replicas and Redis are harmed and clients cancel."""
