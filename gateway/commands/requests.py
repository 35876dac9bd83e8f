"""The service's half of `buzz-gateway resume` and `cancel`. The commands have changed the store already."""

from gateway.outbox import marks
from gateway.store import channels, requests
from gateway.store.database import AgentStore
from gateway.store.transaction import Tx
from gateway.turns.limits import Limits
from gateway.turns.scheduler import Scheduler


async def follow_requests(store: AgentStore, limits: Limits, scheduler: Scheduler) -> None:
    """Until cancelled."""
    changed_elsewhere = store.signal()
    while True:
        changed_elsewhere.clear()
        scheduler.stop_turns(await store.run(_take, limits))
        await changed_elsewhere.wait()


def _take(tx: Tx, limits: Limits) -> list[str]:
    if requests.RESUME in (found := requests.take(tx)):
        limits.lift(tx)
        for stored in channels.load(tx):
            if stored.agent_turns:
                channels.hear_person(tx, stored.channel.id, at=int(tx.now), certainly_new=True)
                marks.end_loop(tx, stored.channel.id)
    return found
