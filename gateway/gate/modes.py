"""Whom an agent answers, judged from what is already known."""

from enum import StrEnum


class RespondTo(StrEnum):
    OWNER_ONLY = "owner-only"
    ALLOWLIST = "allowlist"
    ANYONE = "anyone"
    NOBODY = "nobody"
