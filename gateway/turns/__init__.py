"""A turn from first to last: scheduler, plan, run, fate, settle. `turn.py` shows the whole of one."""
