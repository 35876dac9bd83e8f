"""The tables. A change here needs a migration, which a test compares with this file.

Times are Unix seconds. Events are stored as bytes, because signed text may hold a NUL, which PostgreSQL refuses.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    ColumnElement,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    literal_column,
    text,
)

from gateway.model.states import State

metadata = MetaData()
_Serial = BigInteger().with_variant(Integer, "sqlite")


class Delivery(StrEnum):
    PENDING = "pending"
    SENT = "sent"
    REFUSED = "refused"


def _needed(name: str, type_: Any, default: str | None = None) -> Column[Any]:
    return Column(name, type_, nullable=False, server_default=None if default is None else text(default))


def _key(name: str, type_: Any) -> Column[Any]:
    return Column(name, type_, primary_key=True, autoincrement=False)


def _is_any(column: str, values: Iterable[str]) -> str:
    # For an IN list, SQLite would build a temporary table at every write.
    return " OR ".join(f"{column} = '{value}'" for value in values)


def _one_of(column: str, values: type[StrEnum], name: str) -> CheckConstraint:
    return CheckConstraint(_is_any(column, values), name=name)


def _partial_index(name: str, *columns: str, where: str) -> Index:
    """Migrations give PostgreSQL the same condition. Naming it here would make every command import its dialect."""
    return Index(name, *columns, sqlite_where=text(where))


agents = Table(
    "agents",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("pubkey", Text, nullable=False, unique=True),
    _needed("name", Text),
    # The first start. Catching up never reads further back.
    _needed("floor", BigInteger),
    # When the list of channels was last known; a channel joined since is read from here.
    _needed("channels_at", Double),
    _needed("paused", Boolean, "false"),
    # Set while no turn may start: why, since when, and until when if that is known.
    Column("wait", Text),
    Column("wait_since", Double),
    Column("wait_until", Double),
    # Set by !shutdown or the inactivity exit in a process that has other agents to serve.
    Column("stopped", Text),
    # Set by a command that changed the inbox or outbox behind the service's back.
    _needed("nudged", Boolean, "false"),
    # What the service last said about itself, for `status`.
    Column("report", JSON),
    Column("replica", Text),
    # Rises with each change of replica. A write that carries an older one is refused.
    _needed("epoch", BigInteger, "0"),
    # When the standing !pause or !resume was given, so that an older one found later does not undo it.
    Column("switched_at", Double),
)

replicas = Table(
    "replicas",
    metadata,
    _key("id", Text),
    # On the database's clock. An agent's lease lasts as long as its replica's.
    _needed("alive_until", Double, "0"),
    # The ids of the agents that it has settings for.
    Column("serves", JSON),
    # Lets a replica that lost its connection during a commit find out whether that commit happened.
    _needed("last_commit", BigInteger, "0"),
)

# Each process keeps its own rows. They outlast it, until another finds it gone.
broken_agents = Table(
    "broken_agents", metadata, _key("replica", Text), _key("name", Text), _needed("problem", Text)
)

channels = Table(
    "channels",
    metadata,
    _key("agent", Integer),
    _key("id", Text),
    _needed("description", JSON),
    _needed("complete_until", Double),
    # The loop guard: turns in a row that only agents asked for, and the time up to which people are accounted for.
    _needed("agent_turns", Integer, "0"),
    _needed("heard_until", Double, "0"),
)

inbox = Table(
    "inbox",
    metadata,
    Column("seq", _Serial, primary_key=True),
    _needed("agent", Integer),
    _needed("event_id", Text),
    _needed("author", Text),
    _needed("created_at", BigInteger),
    _needed("channel", Text),
    _needed("conversation", Text),
    _needed("place", Text),
    # Dropped when a message is refused or cancelled, and by pruning once it is done and its reply delivered.
    Column("event", LargeBinary),
    Column("edit", LargeBinary),
    _needed("state", Text),
    # While queued, when it may run. Otherwise, when it entered its state.
    _needed("state_at", Double),
    Column("reason", Text),
    Column("trust", Text),
    _needed("from_agent", Boolean),
    _needed("prompt_tag", Text),
    # Its admission or latest replay, moved on by the time that the agent spent waiting.
    _needed("aged_from", Double),
    _needed("attempts", Integer, "0"),
    _needed("worker_exits", Integer, "0"),
    Column("rerun", Text),
    Column("turn", Text),
    Column("error", Text),
    # Messages that died together share a dead letter.
    Column("letter", Text),
    # A line for each step: the time, the step's name and a detail, separated by tabs.
    _needed("story", Text),
    # The owner whose agent the author was proven to be. It says nothing once the agent has another owner.
    Column("sibling_of", Text),
    _one_of("state", State, "inbox_state"),
    CheckConstraint("(state = 'dead') = (letter IS NOT NULL)", name="inbox_letter"),
    CheckConstraint(
        f"event IS NOT NULL OR {_is_any('state', ('done', 'cancelled', 'refused'))}", name="inbox_event"
    ),
    Index("inbox_by_event", "event_id", "agent", unique=True),
    # With the trust, so that the unfinished rows that are not the owner's are counted from the index alone.
    Index("inbox_by_state", "agent", "state", "state_at", "seq", "trust"),
    _partial_index("inbox_ages", "agent", "aged_from", where="state = 'queued'"),
    _partial_index("inbox_in_transit", "agent", "turn", where="state = 'done' AND event IS NOT NULL"),
    _partial_index("inbox_waiting", "agent", "conversation", "place", "created_at", where="state = 'queued'"),
    _partial_index("inbox_guests", "agent", "author", where="state = 'queued' AND trust = 'guest'"),
    _partial_index("inbox_held", "agent", "author", where="state = 'held'"),
    _partial_index("inbox_letters", "letter", where="letter IS NOT NULL"),
    # A turn in progress holds sequence numbers, so one must never be given out again.
    sqlite_autoincrement=True,
)

outbox = Table(
    "outbox",
    metadata,
    Column("seq", _Serial, primary_key=True),
    _needed("agent", Integer),
    _needed("post", Text),
    _needed("purpose", Text),
    Column("turn", Text),
    _needed("event_id", Text),
    Column("event", LargeBinary),
    _needed("fallbacks", JSON),
    _needed("state", Text),
    # While pending, when to try next. Otherwise, when it entered its state.
    _needed("state_at", Double),
    _needed("added_at", Double),
    _needed("attempts", Integer, "0"),
    Column("error", Text),
    _one_of("state", Delivery, "outbox_state"),
    Index("outbox_by_state", "agent", "state", "state_at"),
    _partial_index("outbox_pending", "agent", "seq", where="state = 'pending'"),
    Index("outbox_by_post", "post"),
    Index("outbox_by_turn", "turn"),
)

# Notices that were given, and are not to be given again until the time has passed or the mark is removed.
marks = Table("marks", metadata, _key("agent", Integer), _key("name", Text), _needed("until", Double))

sessions = Table(
    "sessions",
    metadata,
    _key("agent", Integer),
    _key("conversation", Text),
    _needed("session_id", Text),
    # A digest of the command, workspace and instructions: a session is resumed only under the same ones.
    _needed("setup", Text),
    _needed("turns", Integer),
    # Its running cost, for an agent that reports only that.
    Column("usd", Double),
    _needed("used_at", Double),
    # The least trust of any turn that it has run. Null if 0.1.0 saved it.
    Column("trust", Text),
    # What it had before another was chosen. Some agents resume a session with the model of its last turn.
    Column("default_model", Text),
    Column("default_effort", Text),
)

# What `!model` chose. It outlives the conversation's sessions.
chosen_models = Table(
    "chosen_models",
    metadata,
    _key("agent", Integer),
    _key("conversation", Text),
    _needed("model", Text),
    _needed("at", Double),
)

# Threads that an agent has spoken in: since when, and when last.
threads = Table(
    "threads",
    metadata,
    _key("agent", Integer),
    _key("root", Text),
    _needed("since", BigInteger),
    _needed("used_at", Double),
)

usage = Table(
    "usage",
    metadata,
    _key("agent", Integer),
    # Days since 1970, in UTC.
    _key("day", Integer),
    # "" for the agent's total. Only 0.1.0 writes other rows, for guests.
    _key("author", Text),
    _needed("turns", Integer),
    _needed("tokens", BigInteger),
    _needed("usd", Double),
)

# Each person's share of a day's use in a channel. A heartbeat has "" for both.
charges = Table(
    "charges",
    metadata,
    _key("agent", Integer),
    _key("channel", Text),
    _key("day", Integer),
    _key("person", Text),
    _needed("turns", Double),
    _needed("tokens", Double),
    # Null if no turn reported its cost.
    Column("usd", Double),
    Index("charges_by_person", "agent", "person", "day"),
)

# Provider logins that are at their usage limit. Agents that share a login share its row.
usage_limits = Table("usage_limits", metadata, _key("login", Text), _needed("until", Double))

# An agent's programs whose latest turn failed in a way that the next would too. A turn that succeeds removes the row.
faults = Table(
    "faults",
    metadata,
    _key("agent", Integer),
    _key("login", Text),
    _needed("kind", Text),
    _needed("error", Text),
    _needed("at", Double),
    # Until then, work goes to the next fallback.
    _needed("avoid_until", Double),
)

# Every kind of question that is open in chat.
approvals = Table(
    "approvals",
    metadata,
    _key("agent", Integer),
    # The outbox post that asks.
    _key("post", Text),
    _needed("request", LargeBinary),
    # Null if 0.1.0 asked, which asks only for permission.
    Column("kind", Text),
    Column("turn", Text),
    # Set once no turn waits for the answer. Until this time, a reply starts a new turn.
    Column("left_until", Double),
)

# Work that a session runs between its turns, for each place that is owed its result.
background = Table(
    "background",
    metadata,
    _key("agent", Integer),
    _key("conversation", Text),
    _needed("owed", JSON),
)

# A row stays when its checkout is removed, and says where the thread's work was last.
checkouts = Table(
    "checkouts",
    metadata,
    _key("agent", Integer),
    # The names of the two folders. A URL can hold a credential.
    _key("repository", Text),
    _key("name", Text),
    _needed("conversation", Text),
    _needed("channel", Text),
    _needed("branch", Text),
    # Which replica's disk it is on.
    _needed("holder", Text),
    _needed("may_have_unpushed", Boolean),
    _needed("used_at", Double),
)

# Those that an agent has opened on Buzz, each with the place where its reviews go.
pull_requests = Table(
    "pull_requests",
    metadata,
    _key("agent", Integer),
    _key("id", Text),
    _needed("address", Text),
    _needed("conversation", Text),
    _needed("channel", Text),
    # Null in a DM.
    Column("root", Text),
    _needed("tip", Text),
    _needed("updated_at", Double),
    # The last moment at which no review was missing.
    _needed("read_until", Double),
)

# Progress cards that have yet to get their last edit.
cards = Table(
    "cards",
    metadata,
    _key("agent", Integer),
    _key("message", Text),
    _needed("channel", Text),
    _needed("card", Text),
)

# A row stays for a while after its schedule has ended, so that a turn that is run again does not set it again.
schedules = Table(
    "schedules",
    metadata,
    _key("agent", Integer),
    _key("id", Text),
    _needed("text", Text),
    # Null for a one-off.
    Column("cron", Text),
    _needed("zone", Text),
    _needed("due_at", Double),
    _needed("creator", Text),
    _needed("trust", Text),
    _needed("from_agent", Boolean),
    Column("sibling_of", Text),
    # Where its answers go. With no root, each starts a thread.
    _needed("channel", Text),
    _needed("kind", Integer),
    Column("root", Text),
    Column("parent", Text),
    _needed("session", Text),
    _needed("origin", Text),
    _needed("link", Integer),
    _needed("created_at", Double),
    _needed("state", Text),
    _needed("state_at", Double),
    Column("last_event", Text),
    _needed("has_last_failed", Boolean),
    _needed("failures", Integer),
    _needed("skipped", Integer),
    Index("schedules_by_state", "agent", "state", "due_at"),
)

reactions = Table(
    "reactions",
    metadata,
    _key("agent", Integer),
    _key("target", Text),
    _key("emoji", Text),
    _needed("channel", Text),
    _needed("reaction_id", Text),
)

# One row for each attempt, with no message text. What is not known is null.
turns = Table(
    "turns",
    metadata,
    _key("id", Text),
    _needed("agent", Integer),
    _needed("cause", Text),
    Column("channel", Text),
    # Hex keys and hex ids, separated by spaces, so that both databases can search them with LIKE.
    _needed("askers", Text),
    _needed("event_ids", Text),
    Column("trust", Text),
    Column("model", Text),
    _needed("started_at", Double),
    Column("ended_at", Double),
    Column("outcome", Text),
    Column("tool_calls", Integer),
    Column("input_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("usd", Double),
    Column("approved_by", Text),
    Index("turns_by_start", "started_at"),
    _partial_index("turns_open", "agent", where="outcome IS NULL"),
)

# The names that people go by. Each agent has its own rows, so that replicas never wait for each other's.
people = Table(
    "people",
    metadata,
    _key("agent", Integer),
    _key("pubkey", Text),
    _needed("name", Text),
    _needed("seen_at", Double),
)


def is_in(state: State) -> ColumnElement[bool]:
    """The state as a literal: a partial index is not used for a bound parameter."""
    return inbox.c.state == literal_column(f"'{state}'")


def has_delivery(state: Delivery) -> ColumnElement[bool]:
    return outbox.c.state == literal_column(f"'{state}'")
