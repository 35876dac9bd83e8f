"""What agents may do in chat, and the `buzz-agent-command` helper."""
