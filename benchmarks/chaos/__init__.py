"""Requests through a real gateway while replicas are killed, frozen and restarted and clients cancel."""
