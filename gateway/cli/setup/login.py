"""Logging in to the relay, and diagnosing a failure to."""

import contextlib
import re
from collections.abc import AsyncIterator

import aiohttp

from gateway.cli.setup.findings import CheckFailed, Finding, failed, warning
from gateway.config.settings import AgentSettings
from gateway.nostr import kinds
from gateway.nostr.attestation import tag_owner
from gateway.nostr.event import Event
from gateway.nostr.identity import Identity
from gateway.nostr.keys import npub
from gateway.relay.address import RelayAddress
from gateway.relay.bridge import Bridge
from gateway.relay.client import Relay
from gateway.relay.errors import FederatedIdentityRequired, RelayError

SYNCHRONISE = "Synchronise the one that is wrong, for example with `timedatectl set-ntp true`."
_MEMBERSHIP_NIP = 43
_EXPECTED_URL = re.compile(r"URL mismatch: .* expected `http(s?://[^`]*)/query`")
_CLOCK_DELTA = re.compile(r"timestamp outside .*delta: (\d+)s")
_NOT_TLS = re.compile(
    r"WRONG_VERSION_NUMBER|record layer failure|UNKNOWN_PROTOCOL|packet length too long", re.I
)
# How a TLS port, or a proxy that insists on TLS, answers a plain request.
_WANTS_TLS = re.compile(r"valid HTTP response|HTTP 30[1278]|HTTPS|redirect|scheme isn.t ws", re.I)


@contextlib.asynccontextmanager
async def logged_in(
    http: aiohttp.ClientSession, settings: AgentSettings, identity: Identity
) -> AsyncIterator[Relay]:
    """A RelayError, from the login or from the caller's block, is diagnosed and raised as CheckFailed."""

    async def ignore(_event: Event, _may_be_old: bool) -> None:
        """Nothing is subscribed to."""

    address = RelayAddress(
        settings.relay_url,
        settings.relay_dial,
        proxy=settings.relay_proxy,
        authorities=settings.relay_authorities,
    )
    relay = Relay(http, address, identity, kind=settings.relay_kind)
    try:
        async with relay.connect(ignore, lambda _subscription, _reason: None):
            yield relay
    except FederatedIdentityRequired as error:
        fix = "No setting gets the agent in. Use a community that does not require it, or ask the relay's admin."
        raise CheckFailed(failed("identity", f"The relay answers, but {error}.", fix)) from None
    except RelayError as error:
        reason = str(error)
        if "verification failed" in reason:
            # The socket has one refusal for a wrong clock, a wrong URL and more. The HTTP side says which.
            reason = await _http_refusal(relay.bridge, identity) or reason
        raise CheckFailed(diagnose(reason, settings, identity)) from None


def diagnose(reason: str, settings: AgentSettings, identity: Identity) -> Finding:
    url, dialled = settings.relay_url, settings.relay_dial or settings.relay_url
    dial_setting = "BUZZ_GATEWAY_RELAY_DIAL" if settings.relay_dial else "BUZZ_RELAY_URL"
    if "no community is configured" in reason:
        return failed(
            "host name",
            f"The relay answers, but has no community at {url}.",
            "Set BUZZ_RELAY_URL to the address that people use, with the same host and port: localhost is "
            "not 127.0.0.1. To connect by another address, put that in BUZZ_GATEWAY_RELAY_DIAL.",
        )
    if expected := _EXPECTED_URL.search(reason):
        fix = f"Set BUZZ_RELAY_URL=ws{expected[1]}"
        if not settings.relay_dial:
            fix += f" and, to go on connecting as now, BUZZ_GATEWAY_RELAY_DIAL={url}"
        return failed("scheme", f"The relay knows itself as ws{expected[1]}, not {url}.", f"{fix}.")
    if delta := _CLOCK_DELTA.search(reason):
        return failed(
            "clock",
            f"This machine's clock and the relay's are {delta[1]} s apart, and the relay allows 60 s.",
            SYNCHRONISE,
        )
    if "not a relay member" in reason or "relay_membership_required" in reason:
        return _not_a_member(settings, identity)
    if "blocked:" in reason:
        return failed("membership", f"This key or its owner is banned ({reason}).", "Ask a relay admin.")
    if "verification failed" in reason:
        fix = f"If the relay keeps a list of allowed keys, ask its admin to add {npub(identity.pubkey)}."
        return failed("membership", f"The login was refused ({reason}).", fix)
    if dialled.startswith("wss:") and _NOT_TLS.search(reason):
        return failed("scheme", f"{dialled} does not speak TLS.", f"Write ws:// in {dial_setting}.")
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        fix = "Renew it, or name the file of its private authority in BUZZ_GATEWAY_CA_FILE."
        return failed("relay", f"The certificate of {dialled} is not trusted ({reason}).", fix)
    if "through the proxy" in reason:
        fix = "Check HTTPS_PROXY (HTTP_PROXY for ws://) and its login, or name the relay's host in NO_PROXY."
        return failed("proxy", f"{dialled} is unreachable ({reason}).", fix)
    if dialled.startswith("ws:") and _WANTS_TLS.search(reason):
        text = f"{dialled} does not answer as a relay without TLS would ({reason})."
        return failed("scheme", text, f"Try wss:// in {dial_setting}, and check the port.")
    return failed(
        "relay",
        f"{dialled} is unreachable or not working ({reason}).",
        f"Check {dial_setting}, that the relay is up, and that any proxy before it passes WebSockets.",
    )


async def ignored_attestation(http: aiohttp.ClientSession, relay: Relay) -> Finding | None:
    """A closed relay does not read the attestation of a key that it would let in without one."""
    if not relay.is_buzz or relay.identity.auth_tag is None:
        return None
    nips = (await relay.bridge.info()).get("supported_nips")
    bare = Identity(relay.identity.keys)
    if not isinstance(nips, list) or _MEMBERSHIP_NIP not in nips:
        return None
    if await _http_refusal(Bridge(http, relay.address, bare), bare):
        return None
    return warning(
        "membership",
        "The agent is a relay member itself, so the relay ignores its attestation. It answers, but has a "
        "person's rate limit, and the relay may refuse its live view and usage records.",
        f"Have a relay admin remove {npub(bare.pubkey)} from the members. Its owner's membership lets it in.",
    )


def _not_a_member(settings: AgentSettings, identity: Identity) -> Finding:
    if identity.keys != settings.keys:
        text = f"The owner's key, {npub(identity.pubkey)}, is not a member of this relay."
        fix = "Give the key that you use in Buzz, or ask a relay admin to add this one."
    elif identity.auth_tag and (owner := tag_owner(identity.auth_tag, identity.pubkey)):
        text = "The relay is for members only, and does not let the agent in on its owner's attestation."
        fix = f"Ask a relay admin to make {npub(owner)} a member, and to set BUZZ_ALLOW_NIP_OA_AUTH=true."
    else:
        text = "The relay is for members only. The agent is not one, and has no attestation from one."
        fix = "As a member, run `buzz-gateway enroll` for it."
    return failed("membership", text, fix)


async def _http_refusal(bridge: Bridge, identity: Identity) -> str | None:
    try:
        await bridge.query([{"kinds": [kinds.PROFILE], "authors": [identity.pubkey]}])
    except RelayError as error:
        return str(error)
    return None
