"""Chat commands, and the other events that control the gateway and never reach a worker."""
