"""`buzz-agent-command`: lists and calls the tools that a running gateway or Buzz app holds.

It starts once for every call, so it loads little beyond `json` and `socket`. That is why this package does
without `typing`, `dataclasses`, `argparse`, `pathlib` and `http.client`, and imports rarely used code late.
"""
