"""How long the command line keeps an operator waiting."""

import subprocess
import sys
import time

from bench import history
from bench.plan import GATEWAY, Plan
from bench.results import Check, Figure, Row, require
from bench.stage import BUZZ_GATEWAY, staged

# A bare `import rich` loads nothing that can print.
BASELINE = "import sqlalchemy, typer, rich.console"


async def measure(plan: Plan) -> Row:
    messages = 100_000
    wanted = history.past_id(messages // 2)
    # Each command, and something that it prints only if it did its job.
    cases = {
        "the imports": ([sys.executable, "-c", BASELINE], ""),
        f"{GATEWAY} --help": ([BUZZ_GATEWAY, "--help"], "status"),
        f"{GATEWAY} status": ([BUZZ_GATEWAY, "status"], "default"),
        f"{GATEWAY} why": ([BUZZ_GATEWAY, "why", wanted], "answered"),
    }
    times: dict[str, list[float]] = {label: [] for label in cases}
    async with staged(plan, []) as stage:
        history.fill(plan, stage.data, messages)
        environ = stage.environment()
        for label in [*cases, *plan.alternating(list(cases), times=3)]:
            command, proof = cases[label]
            began = time.perf_counter()
            done = subprocess.run(command, env=environ, cwd=stage.folder, capture_output=True, text=True)
            times[label].append((time.perf_counter() - began) * 1000)
            require(proof in done.stdout and not done.returncode, f"{label} said: {done.stdout}{done.stderr}")
    # The first run of each writes bytecode and fills the page cache.
    base, *figures = [Figure(label, "ms", samples[1:]) for label, samples in times.items()]
    return Row(
        f"Commands on a store of {messages:,} messages",
        [*figures, base],
        [Check.ratio(figure.label.split()[-1], figure, base, 1.5) for figure in figures],
        [
            f'Wall time of the whole process, against `python -c "{BASELINE}"`. Each message has a reply on record.'
        ],
    )
