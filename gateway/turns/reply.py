"""From a completed turn to its signed reply, unless the agent has posted that itself."""

from collections.abc import Sequence
from typing import NamedTuple

from gateway.model.message import Message, Post, Purpose
from gateway.model.outcome import Completed
from gateway.model.scope import Sent
from gateway.outbox.agent import Agent
from gateway.outbox.compose import Destination, compose, people_who_asked
from gateway.outbox.mentions import names_for
from gateway.turns import repeats
from gateway.turns.fate import Finish, fate_of_answer


class Reply(NamedTuple):
    fate: Finish
    post: Post | None
    stand_in: str | None
    """A tool's post that is the reply in place of `post`, unless the relay has refused it."""


async def reply_to(
    agent: Agent, batch: Sequence[Message], outcome: Completed, sent: Sequence[Sent], *, asked_at: float
) -> Reply:
    """`asked_at` is when the worker was given the last of the batch."""
    to = Destination.of(batch)
    # A post counts if it is where the askers will look: in the thread of any of them, or at top level.
    roots = {None, *(thread.root for thread in (to.thread, *to.fallbacks) if thread)}
    sent = [
        each
        for each in sent
        if each.destination.channel == to.channel
        and (each.destination.thread and each.destination.thread.root) in roots
    ]
    self_signed = []
    if agent.settings.share_key:
        events = await repeats.self_signed_posts(agent, to.channel, since=asked_at)
        self_signed = [event.content for event in events if repeats.may_answer(event, batch, asked_at)]
    fate = fate_of_answer(
        outcome,
        batch,
        has_posted=bool(sent or self_signed),
        is_repeat=repeats.is_answered_by(outcome.answer, self_signed),
    )
    if fate.answer is None:
        return Reply(fate, None, sent[-1].post_id if sent and not self_signed else None)
    names = await names_for(agent, agent.channel(to.channel), fate.answer, (m.event.pubkey for m in batch))
    post = compose(
        agent.identity, Purpose.REPLY, fate.answer, to, tagging=people_who_asked(batch), names=names
    )
    stand_in = next((each.post_id for each in sent if repeats.is_same(fate.answer, each.text)), None)
    return Reply(fate, post, stand_in)
