"""A real Nostr relay inside this process: nostr-sdk's, in memory and on loopback."""

import contextlib
from collections.abc import AsyncIterator

from nostr_sdk import LocalRelayBuilder, LocalRelayBuilderNip42, LocalRelayBuilderNip42Mode


@contextlib.asynccontextmanager
async def embedded_relay() -> AsyncIterator[str]:
    """Yields its URL. Like Buzz, it serves only those who have logged in with NIP-42."""
    login = LocalRelayBuilderNip42(mode=LocalRelayBuilderNip42Mode.BOTH)
    relay = LocalRelayBuilder().addr("127.0.0.1").nip42(login).build()
    await relay.run()
    try:
        yield str(await relay.url()).rstrip("/")
    finally:
        relay.shutdown()
