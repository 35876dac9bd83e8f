"""What happened, as told by everything but the gateway: the relay, the workers and the process table."""

import json
import re
from collections import Counter
from pathlib import Path

import psutil

from gateway.nostr.markers import is_notice
from gateway.nostr.threads import thread_of
from tests.support.scripted_agent import EVENT_BLOCK, EVENT_ID, HISTORY_BLOCK


def is_answer(event):
    return event.kind == 9 and not is_notice(event)


def _posts(traffic):
    agents = {agent.pubkey for agent in traffic.agents}
    return (event for event in traffic.relay.events(kind=9) if event.pubkey in agents)


def answer_counts(traffic, word="answered"):
    """How many of the answers that the relay holds name each id.

    The scripted agent says "answered ID …", and in a late result "finished ID …".
    """
    texts = (event.content for event in _posts(traffic) if is_answer(event))
    lists = (ids for text in texts for ids in re.findall(rf"{word}((?: [0-9a-f]{{64}})+)", text))
    return Counter(event_id for ids in lists for event_id in ids.split())


def firing_counts(traffic):
    """How many answers of firings stand under each message. A repeat's stand under none."""
    threads = (thread_of(event) for event in _posts(traffic) if event.content == "fired")
    return Counter(thread and thread.parent for thread in threads)


def firings_put_to(prompt):
    """The schedule and due time that a prompt is for, with its event."""
    found = re.findall(r"your schedule (\w+),.*? due on (.*?\))", prompt)
    return [(firing, event_id) for firing in found for event_id in ids_put_to(prompt)]


def told(traffic, words, messages):
    """The ids of those `messages` that have a notice with these words in their thread, or at their top level."""
    notices = [event for event in _posts(traffic) if is_notice(event) and words in event.content]
    asked = {event_id: event for events in traffic.sent.values() for event_id, event in events.items()}
    parents = (thread.parent for each in notices if (thread := thread_of(each)))
    places = {_place(asked[parent]) for parent in parents if parent in asked}
    return {event_id for event_id in messages if _place(asked[event_id]) in places}


def _place(event):
    thread = thread_of(event)
    return event.channel, thread and thread.root


def channels_told(traffic, words):
    return {event.channel for event in _posts(traffic) if is_notice(event) and words in event.content}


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
