"""A worker: one ACP process, its sessions and prompts, and what its failures mean."""
