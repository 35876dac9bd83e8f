"""Printing what `enroll` and `doctor` find, as they find it."""

import sys
import textwrap

from gateway.cli.output import print_text
from gateway.cli.setup.findings import Finding, Level

_WIDTH = 110
_MARGIN = " " * 23


class Checklist:
    def __init__(self) -> None:
        self.failures = 0

    def report(self, finding: Finding) -> None:
        self.failures += finding.level is Level.FAILED
        paragraphs = [finding.text, *(f"Fix: {finding.fix}".split("\n") if finding.fix else ())]
        lines = [line for paragraph in paragraphs for line in _wrap(paragraph)]
        print_text(f"  {finding.level:<8} {finding.topic:<12}" + f"\n{_MARGIN}".join(lines))
        sys.stdout.flush()


def _wrap(text: str) -> list[str]:
    # A key, a path or a command is there to be copied, and a pipe is there to be searched.
    width = _WIDTH - len(_MARGIN) if sys.stdout.isatty() else sys.maxsize
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
