"""What every kind of turn does on its slot: get a session, prompt it, and record how that went."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

import structlog

from gateway.acp.agents import command_identity
from gateway.acp.jsonrpc import Json
from gateway.acp.prompt import Prompt
from gateway.model.channel import Channel
from gateway.model.outcome import Cancelled, Completed, Failure, FailureKind, Outcome, TurnResult, WorkerError
from gateway.model.question import Ask
from gateway.model.scope import Scope
from gateway.nostr.ids import Pubkey
from gateway.outbox.turn_info import TurnInfo
from gateway.store import conversations
from gateway.store.conversations import SavedSession
from gateway.store.transaction import Tx
from gateway.turns.ledger import Balance, Ledger
from gateway.turns.limits import Throttle
from gateway.workers.launching import session_spec, setup_digest
from gateway.workers.pool import Pool
from gateway.workers.slot import Equipment, LiveSession

log = structlog.get_logger()
T = TypeVar("T")


class Stopped(Exception):
    """The turn was told to stop before its prompt went out."""


class Workshop:
    """What an agent's turns share, and learn from each other."""

    def __init__(self, equipment: Equipment, pool: Pool, throttle: Throttle) -> None:
        self.equipment = equipment
        self.pool = pool
        self.throttle = throttle
        self.setup = setup_digest(equipment.agent.settings)
        self.chosen_model: str | None = None
        """From the owner's live view. It outranks the setting until the agent restarts."""
        self.model: str | None = None
        self.session_warnings: list[str] = []


class Sitting:
    def __init__(self, shop: Workshop, conversation: str, turn: str, *, is_probe: bool) -> None:
        """Takes a slot, so the pool must be holding one in reserve."""
        self._slot = shop.pool.take(conversation)
        self.conversation = conversation
        self.info = TurnInfo(turn, self._slot.index, None, [], time.time())
        self.scope = Scope(None, trusted=True, turn=turn)
        self._shop = shop
        self._agent = shop.equipment.agent
        self._ledger = Ledger(self._agent, shop.throttle, is_probe=is_probe)
        self._live: LiveSession | None = None
        self._prompt: Prompt | None = None
        self._preparing: asyncio.Timeout | None = None
        self._is_stopped = False
        self._forget_session = False
        self._result: TurnResult | None = None

    async def run(self) -> None:
        activity, slot = self._shop.equipment.activity, self._slot
        activity.turn_started(self.info)
        async with slot.lock:
            try:
                outcome = await self._converse()
            finally:
                if slot.tools:
                    slot.tools.scope = None
                harness = command_identity(self._agent.settings.agent_command)
                activity.turn_ended(
                    self.info, self._result, self._live.session if self._live else None, harness=harness
                )
            if isinstance(outcome, Completed):
                slot.note_success()
            elif isinstance(outcome, Failure) and outcome.kind in (FailureKind.AUTH, FailureKind.SETUP):
                self._shop.pool.doubt_login()
            await self._conclude(outcome)
            await self._shop.pool.release(slot)

    def stop(self) -> None:
        self._is_stopped = True
        if self._prompt:
            self._prompt.cancel()
        elif self._preparing and not self._preparing.expired():
            self._preparing.reschedule(0)

    def forget_session(self) -> None:
        self._forget_session = True

    async def _attempt(self) -> Outcome:
        raise NotImplementedError

    async def _conclude(self, outcome: Outcome) -> None:
        raise NotImplementedError

    async def _converse(self) -> Outcome:
        outcome = await self._attempt_safely()
        if isinstance(outcome, Failure) and outcome.kind in (FailureKind.CONTEXT, FailureKind.SESSION_LOST):
            log.info("session_replaced", turn=self.info.id, reason=outcome.kind)
            self._shop.pool.retire(self.conversation)
            await self._agent.store.run(conversations.forget_session, self.conversation)
            outcome = await self._attempt_safely()
        self._result = TurnResult(outcome, self._result.usage if self._result else None)
        return outcome

    async def _attempt_safely(self) -> Outcome:
        self._live = None
        try:
            return await self._attempt()
        except WorkerError as error:
            return error.failure
        except Stopped:
            return Cancelled()

    @contextlib.asynccontextmanager
    async def _stoppable(self) -> AsyncIterator[None]:
        """For work before the prompt that may take long. `stop` ends it with Stopped."""
        if self._is_stopped:
            raise Stopped
        try:
            async with asyncio.timeout(None) as self._preparing:
                yield
        except TimeoutError:
            raise Stopped from None
        finally:
            self._preparing = None
        if self._is_stopped:
            raise Stopped

    async def _session(
        self, channel: Channel | None, thread_root: str | None = None
    ) -> tuple[LiveSession, bool]:
        """The conversation's session on this slot, and whether it is a new one."""
        if self._slot.has_stale_login:
            await self._slot.stop()
            self._slot.has_stale_login = False
        live, is_new = self._slot.sessions.get(self.conversation), False
        if live is None or live.retired or not live.session.usable:
            async with self._stoppable():
                live = await self._open_session(channel, thread_root)
            is_new = not live.session.resumed
        if (model := self._shop.chosen_model) and model != live.session.model:
            await live.session.switch_model(model)
        self._live, self._shop.model = live, live.session.model
        if self._slot.tools:
            self._slot.tools.scope = self.scope
        self._shop.equipment.activity.session_ready(self.info, live.session, is_new=is_new)
        return live, is_new

    async def _open_session(self, channel: Channel | None, thread_root: str | None) -> LiveSession:
        shop, slot, equipment = self._shop, self._slot, self._shop.equipment
        saved = await self._agent.store.run(conversations.saved_session, self.conversation)
        saved = saved if saved and saved.setup == shop.setup else None
        await slot.start()
        instructions = await equipment.prompter.instructions(channel)
        async with shop.pool.room.opening(slot, self.conversation):
            worker, tools = await slot.start()  # Making room may have ended the first.
            spec = session_spec(
                self._agent.settings,
                tools,
                equipment.data_dir,
                instructions=instructions,
                channel=channel,
                thread_root=thread_root,
                model=shop.chosen_model,
                spent_usd=saved.usd if saved else None,
            )
            session = await worker.open_session(spec, saved.session_id if saved else None)
            live = LiveSession(
                session, worker.info, instructions, has_instructions=not session.needs_instructions
            )
            slot.sessions[self.conversation] = live
        if saved and session.resumed:
            live.turns, live.usd = saved.turns, saved.usd
        for warning in set(session.warnings) - set(shop.session_warnings):
            log.warning("session_warning", warning=warning)
        shop.session_warnings = session.warnings
        return live

    def _send(self, live: LiveSession, blocks: list[Json], ask: Ask | None = None) -> Prompt:
        if self._is_stopped:
            raise Stopped
        settings = self._agent.settings
        self._prompt = live.session.prompt(
            blocks, idle_timeout=settings.idle_timeout, max_duration=settings.max_turn_duration, ask=ask
        )
        return self._prompt

    async def _outcome_of(self, prompt: Prompt) -> Outcome:
        result = self._result = await prompt.result()
        self._prompt = None
        self._ledger.add(result)
        if self._live and result.usage and result.usage.cumulative_cost_usd is not None:
            self._live.usd = result.usage.cumulative_cost_usd
        return result.outcome

    async def _record(self, outcome: Outcome, settle: Callable[[Tx], T], guests: Iterable[Pubkey] = ()) -> T:
        """Commit `settle` together with what the turn did to its session, the budget and the login."""
        session, forget = self._close_out(outcome), self._forget_session

        def write(tx: Tx) -> tuple[T, Balance]:
            if forget:
                conversations.forget_session(tx, self.conversation)
            elif session:
                conversations.save_session(tx, self.conversation, session)
            return settle(tx), self._ledger.write(tx, outcome, guests)

        settled, balance = await self._agent.store.run(write)
        self._ledger.apply(outcome, balance)
        if self._forget_session and not forget:
            # A rotation was committed just ahead of this, which has saved the session again.
            await self._agent.store.run(conversations.forget_session, self.conversation)
        return settled

    def _close_out(self, outcome: Outcome) -> SavedSession | None:
        """Retire the session if it has had its day. Returns what to remember of it otherwise."""
        live, limit = self._live, self._agent.settings.max_turns_per_session
        if live is None:
            return None
        live.used_at = time.monotonic()
        live.turns += isinstance(outcome, Completed)
        is_spent = live.session.spoiled or 0 < limit <= live.turns or not live.session.id.isprintable()
        self._forget_session |= is_spent
        live.retired |= self._forget_session
        return SavedSession(live.session.id, self._shop.setup, live.turns, live.usd)
