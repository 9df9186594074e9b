"""`weir up`: vLLM on this machine's GPUs, kept running, behind a gateway."""

from gateway.up.cli import command

__all__ = ["command"]
