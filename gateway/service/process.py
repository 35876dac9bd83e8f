"""The service as a process: its start, its signals and its end."""

import asyncio
import contextlib
import gc
import resource
import signal
import sys
from collections.abc import AsyncIterator
from functools import partial

import structlog

from gateway import __version__
from gateway.config.load import Configuration, load
from gateway.config.sources import Sources
from gateway.model.clock import Clock
from gateway.relay.bridge import open_http_session
from gateway.service import health
from gateway.service.agent import open_runner
from gateway.service.fleet import Fleet
from gateway.store.database import Database
from gateway.store.engine import open_engine
from gateway.telemetry.logs import configure_logs
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.server import serving
from gateway.workers.capacity import WorkerCap
from gateway.workers.isolation import vetted
from gateway.workers.privacy import hide_memory

log = structlog.get_logger()

# Beyond the grace for running turns. Past it, only a store that is down can be holding up the stop.
_STOP_SECONDS = 15
_LONGEST_START_SECONDS = 120
_ALLOCATIONS_PER_COLLECTION = 1000


def run(sources: Sources) -> None:
    """Returns after a deliberate stop. Raises ConfigError, StoreError or ListenError if it cannot start."""
    hide_memory()
    configuration = vetted(load(sources))
    _tune_collector()
    # Each agent holds a socket and a lock file, so the usual soft limit of 1,024 would end at 500 agents.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    configure_logs(configuration.service.log_level, configuration.service.log_format)
    asyncio.run(_serve(sources, configuration))


@contextlib.asynccontextmanager
async def open_fleet(sources: Sources, configuration: Configuration) -> AsyncIterator[Fleet]:
    service, metrics = configuration.service, Metrics()
    database = Database(open_engine(service.data_dir, service.database_url))
    # A single agent is bounded by its own pool, which a reload may resize.
    limit = service.max_workers if service.agents_dir else sys.maxsize
    try:
        async with open_http_session() as http:
            opener = partial(
                open_runner,
                service=service,
                database=database,
                http=http,
                cap=WorkerCap(limit),
                clock=Clock(),
            )
            fleet = Fleet(sources, configuration, database, metrics, opener)
            async with serving(
                service.listen,
                is_chosen=service.listen_chosen,
                scrape=partial(health.scrape, fleet),
                readiness=partial(health.readiness, fleet),
            ):
                yield fleet
    finally:
        await database.close()


async def _serve(sources: Sources, configuration: Configuration) -> None:
    log.info("starting", version=__version__, agents=len(configuration.agents))
    loop = asyncio.get_running_loop()
    async with open_fleet(sources, configuration) as fleet:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:

                def stop() -> None:
                    # A second signal does not wait. What it cuts short is in the store.
                    seconds = 0 if fleet.is_stopping else configuration.service.stop_grace + _STOP_SECONDS
                    log.info("stopping", within=seconds)
                    fleet.stop()
                    with contextlib.suppress(RuntimeError):  # The deadline has passed already.
                        deadline.reschedule(loop.time() + seconds)

                loop.add_signal_handler(signal.SIGTERM, stop)
                loop.add_signal_handler(signal.SIGINT, stop)
                loop.add_signal_handler(signal.SIGHUP, fleet.reload)
                freezing = asyncio.create_task(_freeze_once_ready(fleet), name="freezing")
                try:
                    await fleet.run()
                finally:
                    freezing.cancel()
    log.info("stopped")


async def _freeze_once_ready(fleet: Fleet) -> None:
    """Agents live as long as the process. A collection that walked a thousand of them would stall it for seconds."""
    for _ in range(_LONGEST_START_SECONDS):
        await asyncio.sleep(1)
        if fleet.has_started and not any(member.problem for member in fleet.due_here()):
            break
    gc.freeze()


def _tune_collector() -> None:
    """The collector counts objects, not bytes. At a short command's threshold, dead prompts would pile up."""
    gc.freeze()  # What was imported stays for good, and need not be walked again.
    # A turn lives long enough to be promoted, and by default would wait hours for a full collection. That stays
    # rare in a large process, since Python also waits until a quarter of the old objects are new.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION, 1, 1)
