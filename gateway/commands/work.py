"""Commands about the work in hand. Each takes `only`: the person to whose messages it is limited, if any."""

from collections.abc import Callable, Sequence

from gateway.model.changes import ChangedElsewhere
from gateway.model.message import AFTER_ALL_DATES, Entry
from gateway.model.states import State
from gateway.model.text import duration, several
from gateway.nostr.ids import ChannelId, Pubkey
from gateway.nostr.threads import thread_of
from gateway.store import amendments, conversations, dead_letters, jobs
from gateway.store.jobs import Job
from gateway.store.transaction import Tx

_MOST_LISTED = 10

NameOf = Callable[[Pubkey], str]


def cancel(tx: Tx, command: Entry, only: Pubkey | None, name_of: NameOf) -> str:
    """Said at the top level, it also finds the channel's one job in a thread. Among several it does not guess."""
    if cancel_here(tx, command, only):
        return "🛑 Cancelled."
    channel, sent_by = command.channel, command.ordered_at
    running = jobs.in_channel(tx, channel, State.RUNNING, author=only, sent_by=sent_by)
    found = running or jobs.in_channel(tx, channel, State.QUEUED, author=only, sent_by=sent_by)
    nothing = f"There is nothing {'of yours ' if only else ''}to cancel in this conversation."
    if not found:
        return nothing
    # A job keeps the conversation that it was admitted to, whatever the session policy has become.
    thread = thread_of(command.event)
    meant = [job for job in found if job.root == thread.root] if thread else found
    if len({job.conversation for job in meant}) == 1:
        _cancel(tx, meant[0].conversation, command, only)
        return "🛑 Cancelled." if thread else f"🛑 Cancelled the job in {_link(channel, meant[0])}"
    lines = [f"- For {_askers(batch, name_of)}: {_link(channel, batch[0])}" for batch in _by_thread(found)]
    return "\n".join([f"{nothing} Mention me with `!cancel` in the job's own thread:", *_shortened(lines)])


def cancel_here(tx: Tx, command: Entry, only: Pubkey | None) -> bool:
    return _cancel(tx, command.conversation, command, only)


def _cancel(tx: Tx, conversation: str, command: Entry, only: Pubkey | None) -> bool:
    cancelled = amendments.cancel_work(tx, conversation, sent_by=command.ordered_at, author=only)
    # A session and its background work are everybody's, so a teammate's command does not itself end them.
    if only or not (cancelled or conversations.has_background(tx, conversation)):
        return bool(cancelled)
    conversations.forget_sessions(tx, conversation)
    return True


def retry(tx: Tx, command: Entry, only: Pubkey | None) -> str:
    conversation = command.conversation if thread_of(command.event) else None
    letters = dead_letters.find(
        tx.connection, agent_ids=[tx.agent], channel=command.channel, conversation=conversation, author=only
    )
    if not (count := sum(dead_letters.replay(tx.connection, letter, now=tx.now) for letter in letters)):
        return f"There are no dead letters {'of yours ' if only else ''}in this conversation."
    tx.announce(ChangedElsewhere())
    return f"🔁 Trying {several(count, 'message')} again."


def describe(tx: Tx, command: Entry, name_of: NameOf) -> list[str]:
    """What is running in the command's channel, and where its author stands. Other channels are only counted."""
    channel, sent_by = command.channel, AFTER_ALL_DATES
    lines = _shortened(
        [
            f"- Working for {_askers(batch, name_of)}, {duration(round(tx.now - batch[0].state_at))} so far: "
            + _link(channel, batch[0])
            for batch in _by_thread(jobs.in_channel(tx, channel, State.RUNNING, sent_by=sent_by))
        ]
    )
    if elsewhere := jobs.turns_outside(tx, channel):
        lines.append(f"- Working on {several(elsewhere, 'job')} elsewhere.")
    lines = lines or ["- Nothing is running."]
    if own := jobs.in_channel(tx, channel, State.QUEUED, author=command.author, sent_by=sent_by):
        lines.append(f"- You are number {jobs.place_in_line(tx, own[0])} in line: {_link(channel, own[0])}")
    return lines


def _by_thread(found: Sequence[Job]) -> list[list[Job]]:
    batches: dict[tuple[str, str], list[Job]] = {}
    for job in found:
        batches.setdefault((job.conversation, job.place), []).append(job)
    return list(batches.values())


def _askers(batch: Sequence[Job], name_of: NameOf) -> str:
    return " and ".join(map(name_of, dict.fromkeys(job.author for job in batch)))


def _link(channel: ChannelId, job: Job) -> str:
    thread = f"&thread={job.root}" if job.root != job.event_id else ""
    return f"buzz://message?channel={channel}&id={job.event_id}{thread}"


def _shortened(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_LISTED
    return [*lines[:_MOST_LISTED], f"- And {rest:,} more."] if rest > 0 else lines
