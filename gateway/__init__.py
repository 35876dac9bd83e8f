"""Buzz Gateway: keeps a team's ACP agents answering in Buzz."""

__version__ = "0.2.0"
