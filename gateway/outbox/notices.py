"""The words of every notice. None quotes an agent's error: that can hold URLs, paths and keys."""

import re
from collections.abc import Sequence

from gateway.model.budget import Budget
from gateway.model.question import Question, QuestionKind
from gateway.model.reasons import Dead, Refusal
from gateway.model.screen import SCREEN
from gateway.model.text import duration, one_line

RETRYING = "⏳ I ran into a problem with this, and I am trying again."
STALLED = "⏳ I stopped making progress on this. Your message is kept, and I am starting on it again."
COMMAND_DONE = "✅ Done."
APPROVAL_EXPIRED = "⌛ Nobody answered in time, so this was denied."
MAY_NOT_APPROVE = "🔐 You may not decide this. It waits for one of the people whom my request tags."
QUESTION_EXPIRED = "⌛ Nobody answered in time, so I am going on without an answer."
QUESTION_LEFT = (
    "⏩ Other work is waiting, so I am going on for now. Reply here when you can, and I will take it up."
)
QUESTION_WITHDRAWN = "↩️ This request is withdrawn: its turn has ended."
LATE_FAILED = "⚠️ I failed while reporting on my background work. Ask me how it went."


def auth(login_hint: str) -> str:
    return Dead.AUTH.notice.format(login_hint=login_hint)


def model(name: str | None) -> str:
    return Dead.MODEL.notice.format(model=f"the model {inline_code(name)}" if name else "my default model")


def timeout(seconds: float) -> str:
    return Dead.TIMEOUT.notice.format(turn_cap=duration(seconds))


def budget_warning(budget: Budget, used: float, channel: str, person: str | None) -> str:
    whose = inline_code(person or budget.person[:12]) + " has used" if budget.person else "I have used"
    where = f" in {inline_code(channel or budget.channel)}" if budget.channel else ""
    return (
        f"💰 {whose} {used / budget.limit:.0%} of a {budget.period} budget{where}: {budget.written(used)} of "
        f"{budget.written(budget.limit)} (`BUZZ_GATEWAY_{budget.setting.upper()}`). "
        "At 100%, messages wait until it starts again."
    )


def refused(people: Sequence[tuple[str | None, str]]) -> str:
    """`people` are those who can change that, each by name, if it is known, and by npub."""
    named = " or ".join(f"{inline_code(name)} ({key})" if name else key for name, key in people)
    return f"🔒 I am not set up to answer you here. If you need me, ask {named or 'whoever runs me'}."


def loop(limit: int) -> str:
    return Refusal.LOOP_LIMIT.notice.format(limit=limit)


def rest_attached(characters: int, link: str) -> str:
    return f"📎 This answer is too long for chat. Its other {characters:,} characters are in {link}"


def not_attached(name: str, why: str) -> str:
    return f"⚠️ I could not attach {inline_code(name)}: {why}."


def missing_model(wanted: str, used: str | None) -> str:
    instead = inline_code(used) if used and used != wanted else "its default model"
    return f"⚠️ My agent does not offer the model {inline_code(wanted)}, so I am answering with {instead}."


def fallback(name: str, model: str | None) -> str:
    using = f"{inline_code(name)} ({inline_code(model)})" if model else inline_code(name)
    return f"🔀 My usual model is not available, so I am answering with the fallback {using} until it is."


def background_lost(titles: Sequence[str], why: str) -> str:
    return f"⚠️ This background work was ended, and its result will not come: {why}.\n" + code_block(
        "\n".join(titles)
    )


def work_left_behind(branch: str) -> str:
    return (
        f"⚠️ I am going on in a new checkout, from what was pushed to `{branch}`. Any work that had not been "
        "pushed stayed behind with the earlier one, where whoever runs the gateway can look for it."
    )


def too_many_late_turns(limit: int) -> str:
    return f"⏸️ I have spoken {limit} times in a row without being asked, so I have stopped. Ask me to go on."


def schedule_suspended(schedule: str, text: str, failures: int) -> str:
    return (
        f"⏸️ Schedule `{schedule}` has failed {failures} times in a row, so I have suspended it. "
        f"Once the cause is mended, ask me to set it again.\n{code_block(text, 500)}"
    )


def chain_ended(limit: int) -> str:
    return f"⏸️ I have looked again {limit} times in a row, so I am setting no further time. Ask me to go on."


def question(asked: Question, seconds: float, code: str | None = None) -> str:
    if asked.kind is QuestionKind.ELICITATION:
        return _elicitation(asked, seconds)
    how = "Reply to this message with `!approve` or `!deny`, or react with ✅ or ❌."
    if code:
        how = f"Reply `!approve {code}` or `!deny {code}`."
    how += f" No answer in {duration(seconds)} is a no."
    if asked.kind is QuestionKind.PLAN:
        return f"📋 This is my plan.\n\n{asked.detail}\n\nMay I carry it out? {how}"
    shown = code_block(f"{asked.title}\n{asked.detail}".strip())
    if asked.tool:
        always = f"!approve always {code or ''}".strip()
        # A name can be a title that the model wrote, which is safe only inside the code block.
        tool = f"`{asked.tool}`" if re.fullmatch(r"[\w.-]+", asked.tool) else "this tool"
        how += f"\n`{always}` also allows {tool} for the rest of this session."
    return f"🔐 May I do this?\n{shown}\n{how}"


def _elicitation(asked: Question, seconds: float) -> str:
    paragraphs = [asked.detail] if asked.detail else []
    for field in asked.fields:
        lines = [] if field.label in asked.detail else [f"**{field.label}**"]
        for number, option in enumerate(field.options, 1):
            lines.append(
                f"{number}. " + one_line(": ".join(filter(None, [option.label, option.description])), 500)
            )
        if field.type == "array":
            lines.append("\nYou may choose several.")
        paragraphs.append("\n".join(lines))
    how = "with a number or in words" if any(field.options for field in asked.fields) else "in words"
    each = ", one line for each question" if len(asked.fields) > 1 else ""
    paragraphs.append(f"Reply here {how}{each}, or say `skip`. I will wait {duration(seconds)}.")
    return "❓ " + "\n\n".join(filter(None, paragraphs))


def inline_code(text: str, limit: int = 100) -> str:
    """One line of text that may be hostile. As code, it cannot be a link, an image or a mention."""
    return f"`{one_line(text, limit).replace('`', '')}`"


def code_block(text: str, limit: int = 4000) -> str:
    """Show text that may be hostile: nothing in it can end the block, mention anyone or hide."""
    text = SCREEN.mask(text)
    shown = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text[:limit])
    if len(text) > limit:
        shown += f"\n[{len(text) - limit} more characters are not shown]"
    # A zero-width space breaks up what a client would take for a fence or a mention.
    shown = re.sub(r"(`(?=`)|@|nostr(?=:))", "\\1\u200b", shown, flags=re.IGNORECASE)
    return f"```\n{shown}\n```"
