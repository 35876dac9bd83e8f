import functools
import json
import os
import time

import pytest
import typer

from gateway.cli.main import main
from gateway.store.engine import open_engine
from tests.store.bench import Bench
from tests.support.postgres import database_url, postgres, postgres_url  # noqa: F401

# Building the commands' options takes longer than running most of them.
get_command = functools.cache(typer.main.get_command)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(typer.main, "get_command", get_command)
    for name in [name for name in os.environ if name.startswith(("BUZZ_GATEWAY_", "BUZZ_PRIVATE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("BUZZ_GATEWAY_DATA_DIR", str(tmp_path))

    def run(*arguments, code=0):
        """Returns the JSON if that was asked for, and otherwise all that was printed."""
        with pytest.raises(SystemExit) as caught:
            main(arguments)
        out, run.errors = capsys.readouterr()
        assert caught.value.code == code, run.errors
        return json.loads(out) if "--json" in arguments else out + run.errors

    return run


@pytest.fixture
def store(cli, tmp_path, database_url, monkeypatch):  # noqa: F811
    if database_url:
        monkeypatch.setenv("BUZZ_GATEWAY_DATABASE_URL", database_url)
    store = Bench(open_engine(tmp_path, database_url))
    store.now = time.time() - 600
    yield store
    store.engine.dispose()
