"""Failures of the store, worded for the operator."""


class StoreError(Exception):
    """The store cannot be used, and waiting will not help."""


class LeaseLost(Exception):
    """Another process has taken the agent over. Nothing was written."""
