"""Which server offers which tool."""

import _thread
from collections.abc import Iterator

from gateway.tools.helper.connection import Json
from gateway.tools.helper.errors import GoneError, HelperError, RpcError, UnreachableError, UsageError
from gateway.tools.helper.output import report, suggest
from gateway.tools.helper.server import Server


def all_tools(inherited: Server | None) -> list[Json]:
    merged: dict[str, Json] = {}
    for _, tool in _offers(inherited):
        merged.setdefault(tool["name"], tool)
    return list(merged.values())


def find_tool(inherited: Server | None, name: str) -> tuple[Server, Json]:
    """The newest server that offers the tool. It does not wait for older ones."""
    known = []
    for server, tool in _offers(inherited):
        if tool["name"] == name:
            return server, tool
        known.append(tool["name"])
    raise UsageError(f"There is no tool {name!r}.{suggest(name, known)} The command `tools` lists them.")


def _offers(inherited: Server | None) -> Iterator[tuple[Server, Json]]:
    for server, tools in [(inherited, inherited.list_tools())] if inherited else _advertised_catalogs():
        for tool in tools:
            yield server, tool


def _advertised_catalogs() -> Iterator[tuple[Server, list[Json]]]:
    """Ask all advertised servers at once, and give their answers newest first."""
    from gateway.tools.helper.advertisements import read_advertisements

    listings = [_ToolListing(Server(connection, path)) for connection, path in read_advertisements()]
    failures: list[str] = []
    reached = False
    for listing in listings:
        match listing.wait():
            case list(tools):
                reached = True
                _report_all(failures)
                yield listing.server, tools
            case GoneError():
                pass
            case failure:
                failures.append(str(failure))
    if not reached:
        raise HelperError(
            "\n".join(failures)
            or "No running Buzz offers tools to this user's agents. "
            "Start the Buzz app, or a gateway with BUZZ_GATEWAY_ADVERTISE=true."
        )
    _report_all(failures)


def _report_all(failures: list[str]) -> None:
    while failures:
        report(failures.pop(0))


class _ToolListing:
    """`tools/list` on a thread that never holds up the exit. `_thread` loads faster than `threading`."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._outcome: list[Json] | HelperError = UnreachableError("the request for its tools failed")
        self._pending = _thread.allocate_lock()
        self._pending.acquire()
        _thread.start_new_thread(self._ask, ())

    def wait(self) -> list[Json] | HelperError:
        with self._pending:
            return self._outcome

    def _ask(self) -> None:
        try:
            self._outcome = self.server.list_tools()
        except RpcError as error:
            self._outcome = UnreachableError(f"{self.server.connection.place} answered: {error}")
        except HelperError as error:
            self._outcome = error
        finally:
            self._pending.release()
