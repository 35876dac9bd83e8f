"""Mirrors and checkouts. No other part runs git."""
