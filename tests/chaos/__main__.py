"""Runs a campaign and prints its accounts. Exits with 1, and keeps the logs, if a promise was broken."""

import argparse
import asyncio
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.kills import KillCampaign
from tests.chaos.replicas import FAILOVER_SECONDS, ReplicaCampaign


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--postgres", action="store_true", help="replicas on PostgreSQL, not one process")
    for name, default, meaning in (
        ("--seed", 1, "chooses the messages, the faults and their moments"),
        ("--messages", None, "default 10000, or 1500 with --postgres"),
        ("--kills", 200, "SIGKILLs of the one process"),
        ("--replicas", 3, "with --postgres"),
        ("--agents", 30, "with --postgres"),
        ("--rounds", 2, "with --postgres: each has a kill, a freeze, a stop and a database restart"),
    ):
        text = meaning if default is None else f"{meaning} (default {default})"
        parser.add_argument(name, type=int, default=default, metavar="N", help=text)
    options = parser.parse_args()
    if options.postgres and not 2 <= options.replicas <= options.agents:
        parser.error("a failover needs at least 2 replicas, and an agent for each")
    return options


def main():
    options, began = parse_arguments(), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="gateway-chaos-"))
    print(f"Seed {options.seed}; logs and stores are in {folder}", flush=True)
    if options.postgres:
        campaign = ReplicaCampaign(
            folder,
            options.seed,
            messages=options.messages or 1500,
            replicas=options.replicas,
            agents=options.agents,
            rounds=options.rounds,
            failover_limit=FAILOVER_SECONDS,
        )
    else:
        campaign = KillCampaign(
            folder, options.seed, messages=options.messages or 10_000, kills=options.kills
        )
    accounts = asyncio.run(campaign.run())
    print(accounts)
    print(f"{'FAILED' if accounts.failures else 'Passed'} in {time.monotonic() - began:.0f} s")
    if accounts.failures:
        sys.exit(1)
    shutil.rmtree(folder)


main()
