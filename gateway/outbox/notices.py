"""The words of every notice. None quotes an agent's error: that can hold URLs, paths and keys."""

import re

from gateway.model.reasons import Dead, Refusal
from gateway.model.text import duration, moment, one_line

RETRYING = "⏳ I ran into a problem with this, and I am trying again."
APPROVAL_EXPIRED = "⌛ Nobody answered in time, so this was denied."
APPROVAL_WITHDRAWN = "↩️ This request is withdrawn: its turn has ended."


def auth(login_hint: str) -> str:
    return Dead.AUTH.notice.format(login_hint=login_hint)


def model(name: str | None) -> str:
    return Dead.MODEL.notice.format(
        model=f"the model `{one_line(name, 100).replace('`', '')}`" if name else "my default model"
    )


def timeout(seconds: float) -> str:
    return Dead.TIMEOUT.notice.format(turn_cap=duration(seconds))


def budget_share(until: float) -> str:
    return f"⏳ You have used your share of my daily budget. Your message is kept, and waits until {moment(until)}."


def loop(limit: int) -> str:
    return Refusal.LOOP_LIMIT.notice.format(limit=limit)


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
