"""Live subscriptions. Each is either global or tied to channels, and the two never meet."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from tests.support.relay.filters import is_private_from


@dataclass(eq=False)
class Subscription:
    connection: Any
    id: str
    filters: list
    scopes: set  # Channel ids, or just None for a global subscription.
    deaf: bool = False


class Fanout:
    def __init__(self):
        self.connections = []
        self._by_scope = defaultdict(dict)

    def subscriptions(self):
        return [each for connection in self.connections for each in connection.subscriptions.values()]

    def listening_to(self, channel):
        return list(self._by_scope.get(channel, ()))

    def is_wanted(self, kind, channel):
        filters = (each for subscription in self.listening_to(channel) for each in subscription.filters)
        return any(each.kinds is None or kind in each.kinds for each in filters)

    def add(self, subscription):
        self.remove(subscription.connection, subscription.id)
        subscription.connection.subscriptions[subscription.id] = subscription
        for scope in subscription.scopes:
            self._by_scope[scope][subscription] = None

    def remove(self, connection, subscription_id):
        if subscription := connection.subscriptions.pop(subscription_id, None):
            for scope in subscription.scopes:
                del self._by_scope[scope][subscription]

    def push(self, row):
        for subscription in self.listening_to(row.channel):
            connection = subscription.connection
            if subscription.deaf or is_private_from(row.event, connection.pubkey):
                continue
            if any(each.matches(row) for each in subscription.filters):
                connection.send("EVENT", subscription.id, row.event)

    def revoke(self, channel, has_lost_access):
        for subscription in self.listening_to(channel):
            connection = subscription.connection
            if has_lost_access(connection.pubkey):
                del self._by_scope[channel][subscription]
                subscription.scopes.remove(channel)
                if not subscription.scopes:
                    self.remove(connection, subscription.id)
                    connection.send("CLOSED", subscription.id, "restricted: channel access revoked")
