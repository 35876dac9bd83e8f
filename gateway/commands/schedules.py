"""`!schedules` and `!unschedule`. Each takes `only`: the person to whose schedules a change is limited, if any."""

from collections.abc import Callable

from gateway.gate.commands import argument_of
from gateway.model.message import Entry
from gateway.model.text import one_line
from gateway.nostr.ids import Pubkey
from gateway.outbox.notices import inline_code
from gateway.store import channels, schedules
from gateway.store.transaction import Tx

_TEXT_CHARACTERS = 200


def listing(
    tx: Tx, command: Entry, only: Pubkey | None, name_of: Callable[[Pubkey], str], *, is_owner: bool
) -> str:
    """Everybody in the channel reads this, so what another channel's schedules say is told only to the owner alone."""
    here = channels.get(tx, command.channel)
    is_private = is_owner and here is not None and here.is_two_person_dm
    lines = []
    for each in schedules.standing(tx):
        about = f"For {name_of(each.creator)}: {inline_code(each.text, _TEXT_CHARACTERS)}"
        if each.to.channel == command.channel:
            lines.append(f"- `{each.id}`: {each.when}. {about}")
        elif only is None:
            lines.append(
                f"- `{each.id}`, in another channel: {each.when}. {about if is_private else ''}".rstrip()
            )
    if not lines:
        return f"I have no schedules{' here' if only else ''}. Ask me to do something later, or regularly."
    return "\n".join([*lines, "", "To end one, say `!unschedule ID`."])


def cancel(tx: Tx, command: Entry, only: Pubkey | None) -> str:
    if not (wanted := argument_of(command.event.content)):
        return "Say which, as in `!unschedule ID`. `!schedules` shows the ids."
    schedule = schedules.get(tx, one_line(wanted, 100).lower())
    if schedule is None or (only and schedule.to.channel != command.channel):
        return (
            f"I have no schedule {inline_code(wanted)}{' here' if only else ''}. `!schedules` shows the ids."
        )
    if only not in (None, schedule.creator):
        return "Only its creator, my owner or an admin can end that schedule."
    if not schedules.cancel(tx, schedule.id):
        return f"Schedule `{schedule.id}` has already ended."
    return f"🛑 Schedule `{schedule.id}` is cancelled."
