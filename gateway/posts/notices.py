"""The words of every notice. None quotes an agent's error: that can hold URLs, paths and keys."""

import re
from datetime import UTC, datetime

from gateway.text import one_line

_KEPT = "Your message is kept: the owner can run it again with `!retry`."

RETRYING = "⏳ I ran into a problem with this, and I am trying again."
EXHAUSTED = f"⚠️ I could not answer this, and have stopped trying. {_KEPT}"
BAD_SETUP = f"⚠️ I cannot answer: I am not set up correctly. `buzz-gateway doctor` says how to fix it. {_KEPT}"
EXPIRED = f"⚠️ This waited too long for me to start on it. {_KEPT}"
OVERFLOW = f"⚠️ Too many messages are waiting for me here, so I set this one and later ones aside. {_KEPT}"
EMPTY = "⚠️ I finished without writing an answer. Ask again if you still need one."
REFUSAL = "⚠️ The model declined to go on with this request."
TOKEN_LIMIT = "⚠️ I reached the model's limit for one turn before I had finished. Ask me to go on."
PAUSED = "⏸️ My owner has paused me. Your message is kept, and I will answer when I am resumed."
APPROVAL_EXPIRED = "⌛ Nobody answered in time, so this was denied."
APPROVAL_WITHDRAWN = "↩️ This request is withdrawn: its turn has ended."


def auth(login_hint: str) -> str:
    fix = f"To log in again, go to the gateway's host and {login_hint}."
    return f"⚠️ I cannot answer: authentication with my model provider failed. {fix} {_KEPT}"


def model(name: str | None) -> str:
    named = f"the model `{one_line(name, 100).replace('`', '')}`" if name else "my default model"
    return (
        f"⚠️ I cannot answer: my provider does not know {named}. Choose another with `BUZZ_ACP_MODEL`. {_KEPT}"
    )


def timeout(seconds: float) -> str:
    return f"⚠️ I was stopped at my time limit for one turn, {duration(seconds)}. {_KEPT}"


def usage_limit(until: float) -> str:
    return (
        f"⏳ I have reached my provider's usage limit. Your message is kept; I try again at {moment(until)}."
    )


def budget(until: float) -> str:
    return f"⏳ I have used my daily budget. Your message is kept, and waits until {moment(until)}."


def budget_share(until: float) -> str:
    return f"⏳ You have used your share of my daily budget. Your message is kept, and waits until {moment(until)}."


def loop(limit: int) -> str:
    return (
        f"⏸️ Only agents have asked for my last {limit} turns here, which looks like a loop. "
        "I will not answer agents in this channel until a person writes."
    )


def progress(seconds: float) -> str:
    return f"⏳ Still working on this, {duration(seconds)} so far."


def approval_request(title: str, detail: str, seconds: float, code: str | None = None) -> str:
    shown = code_block(f"{title}\n{detail}".strip())
    how = "Reply to this message with `!approve` or `!deny`, or react with ✅ or ❌."
    if code:
        how = f"Reply `!approve {code}` or `!deny {code}`."
    return f"🔐 May I do this?\n{shown}\n{how} No answer in {duration(seconds)} is a no."


def code_block(text: str, limit: int = 4000) -> str:
    """Show text that may be hostile: nothing in it can end the block, mention anyone or hide."""
    shown = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text[:limit])
    if len(text) > limit:
        shown += f"\n[{len(text) - limit} more characters are not shown]"
    # A zero-width space breaks up what a client would take for a fence or a mention.
    shown = re.sub(r"(`(?=`)|@|nostr(?=:))", "\\1\u200b", shown, flags=re.IGNORECASE)
    return f"```\n{shown}\n```"


def moment(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M} UTC"


def duration(seconds: float) -> str:
    for unit, size in (("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{round(seconds, 1):g} seconds"
