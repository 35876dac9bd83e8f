"""What happened, as told by everything but the gateway: the relay, the workers and the process table."""

import json
from collections import Counter
from pathlib import Path

import psutil

from gateway.nostr.markers import is_notice
from tests.support.scripted_agent import EVENT_BLOCK, EVENT_ID, HISTORY_BLOCK


def is_answer(event):
    return event.kind == 9 and not is_notice(event)


def answer_counts(traffic):
    """How many of the answers that the relay holds name each id. The scripted agent says "answered ID …"."""
    agents = {agent.pubkey for agent in traffic.agents}
    answers = (event for event in traffic.relay.events(kind=9) if event.pubkey in agents and is_answer(event))
    return Counter(event_id for answer in answers for event_id in answer.content.split()[1:])


def prompts(folder):
    """The text of every prompt that any worker got."""
    for log in folder.glob("*/agent.jsonl"):
        # A worker that is killed as it writes can leave half a line.
        for line in log.read_text().splitlines():
            try:
                message = json.loads(line)["message"]
            except ValueError:
                continue
            if message.get("method") == "session/prompt":
                yield "\n".join(block.get("text", "") for block in message["params"]["prompt"])


def ids_put_to(prompt):
    """The events that a prompt asks the worker to answer."""
    blocks = EVENT_BLOCK.findall(HISTORY_BLOCK.sub("", prompt))
    return [event_id for _, body in blocks for event_id in EVENT_ID.findall(body)]


def processes_in(folder):
    """Gateways and all that they start work in this folder, also once they have lost their parent."""
    found = psutil.process_iter(["cwd"])
    return [each for each in found if Path(each.info["cwd"] or "/").is_relative_to(folder.resolve())]
