"""Confining a worker: what it may see, the two tiers that enforce that, and its two ways to the network."""
