"""The gateway: everything that runs in production."""

__version__ = "0.1.0"
DEFAULT_POLICY = "slack"
