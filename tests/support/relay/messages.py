"""The rules for events that point at another: replies, edits, deletions and reactions."""

from gateway.nostr.event import encode_json
from gateway.nostr.ids import is_hex_id
from gateway.nostr.threads import thread_of
from tests.support.relay.refusal import Refused
from tests.support.relay.store import Row


def place_in_thread(community, row):
    if (thread := thread_of(row.event)) is None:
        return
    parent = community.store.get(thread.parent)
    if parent is None:
        raise Refused("invalid: reply parent not found")
    if parent.channel is None:
        raise Refused("invalid: parent event has no channel association")
    if parent.channel != row.channel:
        raise Refused("invalid: parent event belongs to a different channel")
    if thread.root != (parent.root or thread.parent):
        raise Refused("invalid: root tag does not match thread ancestry")
    if parent.depth >= 100:
        raise Refused("invalid: thread depth limit exceeded")
    row.root, row.depth = thread.root, parent.depth + 1


def edit(community, row):
    target = community.store.get(row.event.value("e"))
    if target is None:
        raise Refused("invalid: edit target event not found")
    if target.channel != row.channel:
        raise Refused("invalid: target event belongs to a different channel")
    if not _speaks_for(community, row.event.pubkey, target):
        raise Refused("invalid: must be event author to edit")


def _deletion_by_address(community, event):
    kind, author, name = event.value("a").split(":", 2)
    if author != event.pubkey:
        raise Refused("invalid: must be event author")
    target = community.store.current(int(kind), author, name)
    is_covered = target and target.event.created_at <= event.created_at
    return lambda: community.store.delete(target) if is_covered else None


def deletion(community, row):
    event = row.event
    by_id, by_address = len(event.values("e")), len(event.values("a"))
    if by_id + by_address != 1:
        raise Refused(
            "invalid: deletion events must reference exactly one target via e or a tag"
            f" (got e={by_id}, a={by_address})"
        )
    if by_address:
        return _deletion_by_address(community, event)
    # Deleting again is allowed, so the look-up includes what is already deleted.
    target = community.store.rows.get(event.value("e"))
    if target is None or (target.deleted and event.kind == 9005):
        raise Refused("invalid: target event not found")
    channel = community.channels.by_id.get(row.channel)
    if event.kind == 9005 and target.channel != row.channel:
        raise Refused("invalid: target event belongs to a different channel")
    is_moderated = event.kind == 9005 and channel is not None
    if not (
        _speaks_for(community, event.pubkey, target) or (is_moderated and channel.is_run_by(event.pubkey))
    ):
        raise Refused("invalid: must be event author" + (" or channel owner/admin" if is_moderated else ""))

    def delete():
        community.store.delete(target)
        community.reactions.get(target.event.pubkey, {}).pop(target.event.id, None)
        if is_moderated:
            community.channels.note(
                channel, "message_deleted", actor=event.pubkey, target_event_id=target.event.id
            )

    return delete


def reaction_target(community, event):
    targets = [value for value in event.values("e") if is_hex_id(value)]
    if not targets:
        raise Refused("invalid: reaction must reference a target event via e tag")
    if (target := community.store.get(targets[-1])) is None:
        raise Refused("invalid: reaction target event not found")
    return target


def reaction(community, row):
    event = row.event
    if len(event.content) > 64:
        raise Refused(f"invalid: reaction emoji exceeds 64 characters (got {len(event.content)})")
    slot = (reaction_target(community, event).event.id, event.content or "+")
    standing = community.reactions.setdefault(event.pubkey, {})
    if slot in standing.values():
        raise Refused("duplicate: reaction already exists")
    return lambda: standing.update({event.id: slot})


def summary(community, root):
    """The unstored kind 39005 that follows each reply."""
    replies = [row for row in community.store.referring_to(root.event.id) if row.root == root.event.id]
    body = {
        "descendant_count": len(replies),
        "last_reply_at": max(row.event.created_at for row in replies),
        "participants": list(dict.fromkeys(row.event.pubkey for row in replies))[:10],
        "reply_count": sum(row.depth == 1 for row in replies),
    }
    tags = [["e", root.event.id], ["d", root.event.id], ["h", root.channel]]
    return Row(community.sign(39005, encode_json(body).decode(), tags), root.channel)


def _speaks_for(community, pubkey, target):
    author = target.event.pubkey
    return pubkey in (author, community.access.owners.get(author))


RULES = {5: deletion, 7: reaction, 9005: deletion, 40003: edit}
