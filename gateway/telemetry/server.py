"""/metrics, /healthz and /readyz."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import structlog
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

log = structlog.get_logger()


class ListenError(Exception):
    """The address that the operator chose cannot be bound."""


@contextlib.asynccontextmanager
async def serving(
    address: tuple[str, int] | None,
    *,
    is_chosen: bool,
    scrape: Callable[[], Awaitable[bytes]],
    readiness: Callable[[], tuple[bool, list[str]]],
) -> AsyncIterator[None]:
    async def metrics(_request: web.Request) -> web.Response:
        return web.Response(body=await scrape(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def healthz(_request: web.Request) -> web.Response:
        # A failed agent is restarted and any other failure ends the process, so there is nothing to check.
        return web.Response(text="ok\n")

    async def readyz(_request: web.Request) -> web.Response:
        is_ready, problems = readiness()
        text = "\n".join(["ready" if is_ready else "not ready", *problems, ""])
        return web.Response(text=text, status=200 if is_ready else 503)

    if address is None:
        yield
        return
    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", healthz), web.get("/readyz", readyz)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *address).start()
            log.info("listening", host=address[0], port=runner.addresses[0][1])
        except OSError as error:
            problem = f"Cannot listen on {address[0]}:{address[1]}: {error.strerror}."
            fix = "Set BUZZ_GATEWAY_LISTEN to a free address, or to `off`."
            if is_chosen:
                raise ListenError(f"{problem} {fix}") from None
            log.warning("not_listening", problem=problem, fix=fix)
        yield
    finally:
        await runner.cleanup()
