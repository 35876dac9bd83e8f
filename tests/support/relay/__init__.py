"""A stand-in for the Buzz relay that can be made to fail. `double.py` has its interface."""

from tests.support.relay.double import RelayDouble

__all__ = ["RelayDouble"]
