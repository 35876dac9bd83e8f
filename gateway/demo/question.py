"""One question from the owner, through the whole gateway."""

from gateway.acp.agents import profile_for
from gateway.demo.harness import Harness, StepFailed, until
from gateway.model.message import Purpose
from gateway.model.reasons import Dead, Done
from gateway.model.states import UNFINISHED, State
from gateway.nostr.event import Event
from gateway.store import history

_ANSWER_SECONDS = 180.0


async def ask(harness: Harness, text: str, command: str) -> str:
    """The answer as the relay delivered it. Raises StepFailed with the agent's own error."""
    event = await harness.say(harness.owner, text)

    async def ended() -> history.Record | None:
        record = await harness.record(event)
        # A usage limit leaves the message queued for hours, and shows only as its error.
        is_over = record and (record.error or record.state not in UNFINISHED)
        return record if is_over else None

    record = await until(
        ended, f"{command} may be unable to reach its provider: it did not answer", _ANSWER_SECONDS
    )
    if record.state != State.DONE:
        raise StepFailed(
            f"{command} did not answer: {record.error or record.reason}\n{_fix(record, command)}"
        )
    if record.reason == Done.COMMAND:
        return (await harness.reply(event, notice=True)).content
    posts = await harness.fleet.database.read(history.posts_of, record.turn)
    expected = [post.event_id for post in posts if post.purpose != Purpose.NOTICE]

    async def delivered() -> list[Event] | None:
        heard = {post.id: post for post in harness.posts}
        return [heard[each] for each in expected] if heard.keys() >= set(expected) else None

    if not expected:
        raise StepFailed(f"{command} ended its turn without an answer ({record.reason}).")
    return "\n".join(post.content for post in await until(delivered, "the answer did not reach the relay"))


def _fix(record: history.Record, command: str) -> str:
    if record.reason == Dead.AUTH:
        return f"It is not logged in: {profile_for(command).login_hint}."
    if record.reason == Dead.MODEL:
        return "Its provider does not know the model. `buzz-gateway models` lists those that it offers."
    if record.state == State.QUEUED:
        return "Its provider's usage limit is reached. The service would keep the message until that ends."
    return "Check that it is installed, that it speaks ACP with these --agent-args, and its provider's variables."
