"""`weir doctor`: checks of live replicas, before they take traffic."""

from gateway.doctor.cli import command

__all__ = ["command"]
