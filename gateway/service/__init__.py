"""Wiring: one agent, a fleet of them, and the process."""
