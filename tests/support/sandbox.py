"""Choosing the sandbox's tier in a test."""

import os

import pytest

from gateway.workers.sandbox.policy import SandboxError
from gateway.workers.sandbox.tiers import find_tier
from tests.support.gateway import BIN

TIERS = ("bubblewrap", "Landlock")


def without_bubblewrap(folder):
    """A PATH on which bubblewrap fails, as it does in a container."""
    folder.mkdir(exist_ok=True)
    (folder / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create a namespace' >&2; exit 1")
    (folder / "bwrap").chmod(0o755)
    return os.pathsep.join([str(folder), str(BIN), os.environ["PATH"]])


def path_for(tier, folder):
    """A PATH with which the gateway picks this tier. Skips the test on a host that does not allow it."""
    path = without_bubblewrap(folder) if tier == "Landlock" else f"{BIN}{os.pathsep}{os.environ['PATH']}"
    try:
        found = find_tier(path, None)
    except SandboxError as error:
        pytest.skip(str(error))
    if found.name != tier:
        assert not (os.environ.get("CI") and "not on PATH" in found.why), "CI must install bubblewrap"
        pytest.skip(found.why)
    return path


@pytest.fixture(params=TIERS)
def tier(request):
    return request.param


@pytest.fixture
def sandbox(tier, tmp_path_factory):
    """The variables that turn the sandbox on, in each tier."""
    return {"BUZZ_GATEWAY_SANDBOX": "on", "PATH": path_for(tier, tmp_path_factory.getbasetemp() / "no-bwrap")}


def other_warnings(text):
    """A command's warnings, but for the sandbox's, which depend on the host."""
    return [line for line in text.splitlines() if "warning" in line and "sandbox" not in line]
