"""Seeded campaigns of faults against the real program. Run them with `python -m tests.chaos --help`."""
