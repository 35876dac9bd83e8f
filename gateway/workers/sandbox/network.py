"""One sandboxed worker's two proxies: how they come to listen where it can reach them, and how it is told."""

import asyncio
import secrets
import socket
from collections.abc import Callable, Mapping
from typing import Any

from gateway.model.egress import Egress
from gateway.workers.sandbox.egress_proxy import EgressProxy
from gateway.workers.sandbox.provider_proxy import ProviderProxy
from gateway.workers.sandbox.providers import OPENAI_COMPAT, CodexProvider, routes_for, without_keys

# In a network of its own, every port is free.
_INNER_PORTS = (3128, 3129)


class Network:
    def __init__(
        self,
        egress: Egress,
        env: Mapping[str, str],
        codex: CodexProvider | None,
        *,
        is_own: bool,
        on_refusal: Callable[[], None],
    ) -> None:
        """`is_own` says that the worker has a loopback of its own. Raises OSError. Call `close`."""
        self._egress, self._codex = egress, codex
        self._routes = routes_for(env, codex)
        self._way_out = EgressProxy(egress, None if is_own else secrets.token_hex(16), env, on_refusal)
        self._providers = ProviderProxy(self._routes, env)
        self.descriptors: tuple[int, ...] = ()
        if is_own:
            # Only a process inside can listen there, so the worker's first step sends the listeners out.
            self._sockets = list(socket.socketpair())
            self.descriptors, self._ports = (self._sockets[1].fileno(),), list(_INNER_PORTS)
            self.orders = ["listen", str(*self.descriptors), ",".join(map(str, self._ports))]
        else:
            self._sockets = [socket.create_server(("127.0.0.1", 0)) for _ in _INNER_PORTS]
            self._ports = [listener.getsockname()[1] for listener in self._sockets]
            self.orders = [word for port in self._ports for word in ("port", str(port))]
        self._starting = asyncio.create_task(self._serve(is_own), name="sandbox proxies")

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        env = {
            name: self.without_keys(value) for name, value in inherited.items() if name.lower() != "all_proxy"
        }
        env |= self._proxy_variables() | self._provider_variables()
        for route in self._routes:
            # A key that is too short to search for is still replaced in its own variable.
            env |= {name: self._providers.dummies[key] for name, key in route.keys.items()}
            if (
                route.provider is OPENAI_COMPAT
                and route.is_official
                and env.get("OPENAI_COMPAT_API") != "chat"
            ):
                env["OPENAI_COMPAT_API"] = "responses"  # The agent would have told that from the host.
            if self._codex:
                url = self._providers.url(self._ports[1], route)
                env |= self._codex.variables(env, route, url, may_search=not self._egress.is_narrow)
        return env

    def mcp_server(self, server: Mapping[str, Any]) -> dict[str, Any]:
        """Some agents hand an MCP server none of their own environment."""
        cleaned: dict[str, Any] = self.without_keys(server)
        if "command" in server:
            added = self._proxy_variables() | (self._provider_variables() if cleaned != server else {})
            kept = [pair for pair in cleaned["env"] if pair["name"] not in added]
            cleaned["env"] = [*kept, *({"name": name, "value": value} for name, value in added.items())]
        return cleaned

    def without_keys(self, value: Any) -> Any:
        return without_keys(value, self._providers.dummies)

    async def close(self) -> None:
        self._starting.cancel()
        await asyncio.wait([self._starting])
        await asyncio.gather(self._way_out.close(), self._providers.close())
        for each in self._sockets:
            each.close()

    def _proxy_variables(self) -> dict[str, str]:
        # Where the host's loopback is allowed, the name leads there and the address stays the worker's own.
        names_host = any(item.partition(":")[0] in ("any", "localhost") for item in self._egress.items)
        url, direct = self._way_out.url(self._ports[0]), "127.0.0.1" if names_host else "127.0.0.1,localhost"
        variables = {"http_proxy": url, "https_proxy": url, "no_proxy": direct}
        return (
            variables
            | {name.upper(): value for name, value in variables.items()}
            | {"NODE_USE_ENV_PROXY": "1"}
        )

    def _provider_variables(self) -> dict[str, str]:
        return {
            name: self._providers.url(self._ports[1], route)
            for route in self._routes
            for name in route.provider.url_variables
        }

    async def _serve(self, is_own: bool) -> None:
        if is_own:
            channel, loop, sent = self._sockets[0], asyncio.get_running_loop(), asyncio.Event()
            loop.add_reader(channel, sent.set)
            try:
                await sent.wait()
            finally:
                loop.remove_reader(channel)
            descriptors = socket.recv_fds(channel, 1, len(_INNER_PORTS))[1]
            for end in self._sockets:
                end.close()
            self._sockets = [socket.socket(fileno=each) for each in descriptors]
        await self._way_out.serve(self._sockets[0])
        await self._providers.serve(self._sockets[1])
