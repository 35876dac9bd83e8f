"""A turn that nobody asked for, so that the agent can look around. Its answer is posted nowhere."""

import secrets
import time

import structlog

from gateway.model.outcome import Completed, Failure, Outcome
from gateway.turns.sitting import Sitting, Workshop

log = structlog.get_logger()

CONVERSATION = "heartbeat"


class Heartbeat(Sitting):
    def __init__(self, shop: Workshop, *, is_probe: bool) -> None:
        super().__init__(shop, CONVERSATION, secrets.token_hex(8), is_probe=is_probe)

    async def _attempt(self) -> Outcome:
        live, _ = await self._session(None)
        blocks = self._shop.equipment.prompter.heartbeat(time.time(), live.pending_instructions)
        outcome = await self._outcome_of(self._send(live, blocks))
        live.has_instructions |= isinstance(outcome, Completed)
        return outcome

    async def _conclude(self, outcome: Outcome) -> None:
        await self._record(outcome, lambda tx: None)
        if isinstance(outcome, Failure):
            log.warning("heartbeat_failed", kind=outcome.kind, error=outcome.detail)
