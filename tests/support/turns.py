"""Scenes that the end-to-end tests of turns share."""

from pathlib import Path

from tests.support.waiting import until


class Hold:
    """In a message's text, it keeps the scripted agent's turn running until `release`."""

    def __init__(self, folder, name="go"):
        self.path = folder / name

    def __str__(self):
        return f"[[wait {self.path}]]"

    def release(self):
        self.path.touch()


async def busy(chat, gateway, text, **options):
    """Says something, and returns it once the agent has been prompted with it."""
    event = chat.say(text, **options)
    await gateway.prompted(event)
    return event


async def flushed(gateway):
    """After this, everything that the gateway has decided to say is on the relay."""
    await until(lambda: not gateway.rows("SELECT seq FROM outbox WHERE state = 'pending'"))


def named(answer):
    """The events that a scripted agent's default answer covers."""
    return answer.content.split()[1:]


def sessions_prompted(gateway):
    return [each["sessionId"] for each in gateway.received("session/prompt")]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
