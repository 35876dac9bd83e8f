"""The text that no message prompts: a session's standing context, and the heartbeat."""

import functools
from importlib import resources
from string import Template

from gateway.config.settings import AgentSettings, SessionPolicy
from gateway.model.text import timestamp
from gateway.nostr.event import Event
from gateway.nostr.memory import Memory
from gateway.prompts import escape
from gateway.prompts.escape import Section, section

_DOCUMENT_CHARACTERS = 65_536
_SESSIONS = {
    SessionPolicy.CHANNEL: "Each channel and each DM has a session of its own, which its threads share.",
    SessionPolicy.THREAD: "Each thread and each DM has a session of its own.",
}
_NO_MEMORY = (
    "Your core memory is empty. Use write_memory to keep who you are and what should outlast a session."
)


def configured(settings: AgentSettings) -> list[str]:
    """The operator's text is passed as it was written."""
    parts = {}
    if not settings.no_base_prompt:
        sessions = f"{_SESSIONS[settings.session_policy]} Sessions share only your workspace and core memory."
        built_in = Template(_built_in("base.md")).substitute(sessions=sessions)
        parts[Section.BASE] = settings.base_prompt or built_in
        parts[Section.WORKSPACE] = f"Your working directory is {settings.workspace}"
    parts[Section.AGENT_INSTRUCTIONS] = settings.system_prompt or ""
    parts[Section.TEAM_INSTRUCTIONS] = settings.team_instructions or ""
    return [section(tag, text.strip()) for tag, text in parts.items() if text.strip()]


def checkout(branch: str, *, left_work: bool) -> str:
    text = (
        f"Your working directory is this conversation's own git checkout, on the branch {branch}. Stay on that "
        "branch. To propose a change, commit it and call the open_pull_request tool, which pushes for you; call it "
        "again after further commits. `git push` does not work, and what is pushed must never be rewritten. "
        "`git fetch` brings the default branch (origin/HEAD) and others' branches, as of the start of each turn."
    )
    lost = " This checkout is new: work that you had not pushed earlier in this conversation is not in it."
    return section(Section.CHECKOUT, text + lost * left_work)


def memory(found: Memory | None) -> str:
    # The agent writes it, but often from what others have said.
    return section(Section.MEMORY, _document(found.text) if found and found.text.strip() else _NO_MEMORY)


def huddle(event: Event | None) -> str:
    return section(Section.HUDDLE, _document(event.content)) if event else ""


def canvas(event: Event | None) -> str:
    if event is None:
        return ""
    changed = f"revision {event.id}, of {timestamp(event.created_at)}"
    return section(Section.CANVAS, f"This channel has a shared document ({changed}). read_canvas shows it.")


def heartbeat(settings: AgentSettings, now: float) -> str:
    task = settings.heartbeat_prompt or _built_in("heartbeat.md")
    ending = "Your final text is posted nowhere. To tell somebody something, use send_message."
    return section(Section.HEARTBEAT, f"Time: {timestamp(now)}\n{task.strip()}\n{ending}")


def _document(text: str) -> str:
    return escape.INDENT + escape.quote(text, _DOCUMENT_CHARACTERS)


@functools.cache
def _built_in(name: str) -> str:
    return resources.files("gateway.prompts").joinpath(name).read_text(encoding="utf-8")
