"""The `buzz-gateway` command."""
