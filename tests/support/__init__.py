"""What tests share: real server processes, and waiting on conditions."""

from .server import Server, wait_until

__all__ = ["Server", "wait_until"]
