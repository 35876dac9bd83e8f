"""Keys and signed events for tests."""

import hashlib
import itertools
import time

from gateway.nostr.attestation import attest
from gateway.nostr.event import sign_event
from gateway.nostr.keys import Keys

CHANNEL = "0b6f3c1e-8a52-4c0e-9d57-3f1f6a7e2b10"
_serial = itertools.count()


def keys_for(name):
    """The same key for the same name, in every run."""
    return Keys(hashlib.sha256(f"buzz-gateway test key {name}".encode()).digest())


OWNER = keys_for("owner")
AGENT = keys_for("agent")
SIBLING = keys_for("sibling")
STRANGER = keys_for("stranger")


def message(author, text="hello", *, to=AGENT, channel=CHANNEL, tags=(), kind=9, at=None):
    """A channel message that mentions `to` (None for nobody). No two calls give the same id."""
    mention = [["p", to.pubkey]] if to else []
    all_tags = [["h", channel], *mention, *tags, ["serial", str(next(_serial))]]
    return sign_event(author, kind, text, all_tags, created_at=time.time() if at is None else at)


def profile(author, *, owner=None, content="{}", at=None):
    """A kind 0, attested by `owner` if one is given."""
    tags = [attest(owner, author.pubkey)] if owner else []
    return sign_event(author, 0, content, tags, created_at=time.time() if at is None else at)
