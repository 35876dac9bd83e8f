"""Writing a batch's fate. The new states and the signed reply or notice are one transaction."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, assert_never

from gateway.model.message import Message, Purpose
from gateway.model.reasons import Dead, Done, Rerun
from gateway.model.states import State, TurnOutcome
from gateway.model.text import moment
from gateway.outbox import marks, notices
from gateway.outbox.agent import Agent
from gateway.outbox.compose import Destination, compose, notice_to
from gateway.outbox.sender import enqueue
from gateway.store import backlog, conversations, outbox
from gateway.store.transaction import Tx
from gateway.store.transitions import bury, move
from gateway.turns.fate import AwaitReset, Bury, Finish, Requeue, Retry, unanswered
from gateway.turns.reply import Reply

_FINISHED_AS = {
    Done.ANSWERED: TurnOutcome.ANSWERED,
    Done.ANSWERED_ITSELF: TurnOutcome.ANSWERED,
    Done.NO_REPLY: TurnOutcome.NO_REPLY,
}


@dataclass(slots=True)
class Settled:
    outcome: TurnOutcome
    dead_letters: list[Dead] = field(default_factory=list)


class Settlement:
    def __init__(self, agent: Agent, turn: str | None, batch: Sequence[Message]) -> None:
        self._agent = agent
        self._turn = turn
        self._batch = batch

    def write(self, tx: Tx, fate: Reply | Retry | Bury | AwaitReset | Requeue) -> Settled:
        still_running = backlog.still_running(tx, [message.seq for message in self._batch])
        if len(still_running) < len(self._batch):
            # An answer to a batch from which something was taken back may rest on what was taken back.
            self.requeue(tx, Rerun.WITHDRAWAL)
            return Settled(TurnOutcome.CANCELLED)
        match fate:
            case Reply():
                return self._finish(tx, fate)
            case Retry():
                return self._retry(tx, fate)
            case Bury():
                self._bury(tx, self._batch, fate.reason, fate.error)
                if marks.is_first_dead_letter(tx, fate.reason, self._batch[0].channel):
                    self._notice(tx, self._batch, fate.notice)
                return Settled(TurnOutcome.DEAD, [fate.reason])
            case AwaitReset():
                self.requeue(tx, Rerun.FAILURE, f"usage limit, until {moment(fate.until)}", error=fate.error)
                return Settled(TurnOutcome.USAGE_LIMIT)
            case Requeue():
                self.requeue(tx, fate.why)
                return Settled(TurnOutcome.REQUEUED)
            case _:
                assert_never(fate)

    def _finish(self, tx: Tx, reply: Reply) -> Settled:
        fate, post, stand_in = reply
        if stand_in and outbox.adopt_as_reply(tx, stand_in):
            post = None
            if fate.reason is Done.ANSWERED:
                fate = Finish(Done.ANSWERED_ITSELF)
        elif stand_in and fate.reason is Done.ANSWERED_ITSELF:
            fate = unanswered(self._batch)
        self._move(tx, self._batch, State.DONE, reason=fate.reason, error=None)
        if post:
            enqueue(tx, self._agent, post, self._turn)
        if fate.notice:
            self._notice(tx, self._batch, fate.notice)
        return Settled(_FINISHED_AS.get(fate.reason, TurnOutcome.INCOMPLETE))

    def _retry(self, tx: Tx, fate: Retry) -> Settled:
        for message in self._batch:
            if (delay := fate.delays.get(message.seq)) is not None:
                self._move(
                    tx,
                    [message],
                    State.QUEUED,
                    detail=f"attempt {message.attempts + 1} failed, next in {delay:.1f} s: {fate.error}",
                    state_at=tx.now + delay,
                    attempts=message.attempts + 1,
                    worker_exits=message.worker_exits + fate.worker_exited,
                    rerun=Rerun.FAILURE,
                    error=fate.error,
                )
        exhausted = [message for message in self._batch if message.seq not in fate.delays]
        if fate.notice:
            self._notice(tx, exhausted or self._batch, fate.notice)
        if not exhausted:
            return Settled(TurnOutcome.RETRY)
        self._bury(tx, exhausted, Dead.EXHAUSTED, fate.error)
        return Settled(TurnOutcome.DEAD, [Dead.EXHAUSTED])

    def requeue(self, tx: Tx, /, why: Rerun | None, detail: str = "", **values: Any) -> None:
        """Each keeps its place in the line."""
        for message in self._batch:
            changes = {"state_at": message.due_at, "rerun": why or message.rerun, **values}
            self._move(tx, [message], State.QUEUED, detail=detail or why or "not started", **changes)

    def _bury(self, tx: Tx, messages: Sequence[Message], reason: Dead, error: str) -> None:
        backlog.count_attempt(tx, seqs := [message.seq for message in messages])
        bury(tx, seqs, source=State.RUNNING, reason=reason, error=error)

    def _move(self, tx: Tx, messages: Sequence[Message], to: State, **values: Any) -> None:
        move(tx, [message.seq for message in messages], sources=[State.RUNNING], to=to, **values)

    def _notice(self, tx: Tx, messages: Sequence[Message], text: str) -> None:
        outbox.add(tx, notice_to(self._agent.identity, messages, text), self._turn)


def recover(tx: Tx, agent: Agent) -> int:
    """Deal with the turns that a crash cut short. Returns how many dead letters that made."""
    batches: dict[str, list[Message]] = {}
    for message in backlog.running(tx):
        batches.setdefault(message.conversation, []).append(message)
    error, letters = "the gateway ended in the middle of the turn", 0
    for batch in batches.values():
        # It costs an attempt, or a message that brings the gateway down would do so for ever.
        exhausted = [message for message in batch if message.attempts >= max(agent.settings.retry_limit, 1)]
        seqs = [message.seq for message in exhausted]
        backlog.count_attempt(tx, [message.seq for message in batch])
        if bury(tx, seqs, source=State.RUNNING, reason=Dead.EXHAUSTED, error=error):
            outbox.add(tx, notice_to(agent.identity, exhausted, Dead.EXHAUSTED.notice))
            letters += 1
        # They were taken from the head of the line, so they go back there.
        head = backlog.oldest_age_origin(tx)
        again = [replace(message, due_at=head) for message in batch]
        Settlement(agent, None, again).requeue(tx, Rerun.RESTART, error, error=error)
    for request in conversations.close_approvals(tx):
        if request.channel:
            to = Destination.under(request.channel, [request])
            outbox.add(tx, compose(agent.identity, Purpose.NOTICE, notices.APPROVAL_WITHDRAWN, to))
    return letters
