"""What can go wrong with a relay, and what its refusals mean."""

import re

from gateway.model.text import one_line

_RETRY_IN = re.compile(r"retry in (\d{1,6})s")
_TIMED_OUT_UNTIL = re.compile(r"timed out until (\d{1,12})")
_TRANSIENT = (
    "error:",
    "auth-required:",
    "invalid: db error",
    "invalid: storage error",
    "restricted: authorization unavailable",
)
_UNSTATED_LIMIT_SECONDS = 5.0
# The relay's windows last a minute. A proxy that names a day must not silence the agent for one.
_LONGEST_LIMIT_SECONDS = 300.0


class RelayError(Exception):
    """A request did not succeed. The same request may succeed later."""

    def __init__(self, message: str, *, status: int | None = None) -> None:
        super().__init__(one_line(message, 300))
        self.status = status


class RateLimited(RelayError):
    """The relay will refuse this until `retry_after` seconds have passed."""

    def __init__(self, message: str, retry_after: float, *, status: int | None = None) -> None:
        super().__init__(message, status=status)
        self.retry_after = retry_after


class Refused(RelayError):
    """The relay understood the request and will not accept it as it is."""


class Disconnected(RelayError):
    """The socket has closed or must be replaced."""


class FederatedIdentityRequired(Disconnected):
    """Nothing but a change on the relay's side will let the agent in."""

    def __init__(self) -> None:
        super().__init__(
            "the community requires federated identity (NIP-FI), which the gateway does not offer yet"
        )


class TooLarge(RelayError):
    """The answer was over the size limit."""


def rate_limit(message: str, *, status: int | None = None) -> RateLimited:
    hint = _RETRY_IN.search(message)
    # The hint is rounded down, and can be 0.
    seconds = int(hint[1]) + 1.0 if hint else _UNSTATED_LIMIT_SECONDS
    return RateLimited(message, min(seconds, _LONGEST_LIMIT_SECONDS), status=status)


def refusal(message: str, *, now: float, status: int | None = None) -> RelayError:
    """Class the reason in an OK false, a CLOSED or the bridge's equivalent."""
    if message.startswith("rate-limited:"):
        return rate_limit(message, status=status)
    if until := _TIMED_OUT_UNTIL.search(message):
        return RateLimited(message, max(int(until[1]) - now, 0) + 1, status=status)
    # The relay also gives the membership refusal when its own look-up failed.
    if message.startswith(_TRANSIENT) or message == "relay_membership_required":
        return RelayError(message, status=status)
    return Refused(message, status=status)
