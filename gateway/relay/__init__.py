"""The connection, subscriptions, catch-up, HTTP bridge and channel directory."""
