"""A turn that nobody asked for, so that the agent can look around. Its answer is posted nowhere."""

import secrets
import time

import structlog

from gateway.acp.outcome import Completed, Failure, Outcome
from gateway.activity.turn_info import TurnInfo
from gateway.tools.scope import Scope
from gateway.turns.sitting import Sitting, Workshop

log = structlog.get_logger()

CONVERSATION = "heartbeat"


class Heartbeat(Sitting):
    def __init__(self, shop: Workshop) -> None:
        slot, turn = shop.pool.take(CONVERSATION), secrets.token_hex(8)
        info = TurnInfo(turn, slot.index, None, [], time.time())
        super().__init__(shop, slot, CONVERSATION, info, Scope(None, trusted=True, turn=turn))

    async def _attempt(self) -> Outcome:
        live, _ = await self._session(None)
        blocks = self._shop.equipment.prompter.heartbeat(time.time(), live.pending_instructions)
        outcome = await self._outcome_of(self._send(live, blocks))
        live.has_instructions |= isinstance(outcome, Completed)
        return outcome

    async def _conclude(self, outcome: Outcome) -> None:
        self._accounted(
            outcome, *await self._agent.store.run(self._account, outcome, self._close_out(outcome))
        )
        if isinstance(outcome, Failure):
            log.warning("heartbeat_failed", kind=outcome.kind, error=outcome.detail)
