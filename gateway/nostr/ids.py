"""Identifiers as distinct types, parsed once at the edge."""

import re
from typing import NewType

Pubkey = NewType("Pubkey", str)
EventId = NewType("EventId", str)
ChannelId = NewType("ChannelId", str)

is_hex_id = re.compile(r"[0-9a-f]{64}").fullmatch
