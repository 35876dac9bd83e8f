"""The tool that pushes a thread's branch and, on Buzz, opens or updates its pull request."""

from dataclasses import replace
from typing import Annotated, ClassVar

from msgspec import Meta

from gateway.acp.jsonrpc import Json
from gateway.model.channel import Channel, ChannelType
from gateway.model.message import Destination, Purpose
from gateway.model.question import Field, Option, Question, QuestionKind
from gateway.model.scope import Work
from gateway.model.text import one_line
from gateway.nostr import kinds, pull_requests
from gateway.nostr.event import Tag
from gateway.outbox.compose import compose
from gateway.outbox.notices import code_block
from gateway.relay.budget import Lane
from gateway.relay.errors import RelayError
from gateway.store import checkouts
from gateway.store.checkouts import PullRequest
from gateway.tools.call import NO_TURN, Call
from gateway.tools.errors import ToolError
from gateway.tools.sending import DELIVERY_SECONDS, send_text
from gateway.tools.tool import Tool
from gateway.workspaces.git import GitError
from gateway.workspaces.mirror import Diverged, Received
from gateway.workspaces.workspaces import Proposal

_NO_CHECKOUT = (
    "This turn has no checkout to push. That takes a repository for this channel (BUZZ_GATEWAY_REPOSITORY), "
    "and a request from your owner, their agents or a listed key."
)
_YES_OR_NO = Field(
    "open", "Shall I open it?", options=(Option("yes", "Yes"), Option("no", "No")), required=True
)


class OpenPullRequest(Tool, kw_only=True):
    """Push the commits on this thread's branch and propose them. Commit first. The pull request and its diff
    are posted in the thread for you. Call it again after further commits, to update the same pull request."""

    read_only: ClassVar[bool] = False
    title: Annotated[str, Meta(max_length=1000, description="One line, of at most 256 bytes.")]
    description: Annotated[str, Meta(description="What changed and why, in Markdown.")] = ""

    async def run(self, call: Call) -> Json:
        self.title, self.description = one_line(self.title, 1000), self.description.replace("\0", "\ufffd")
        if not 0 < len(self.title.encode()) <= pull_requests.MAX_SUBJECT_BYTES:
            raise ToolError(f"`title` must have 1 to {pull_requests.MAX_SUBJECT_BYTES} bytes.")
        if len(self.description.encode()) > pull_requests.MAX_DESCRIPTION_BYTES:
            raise ToolError(f"`description` may have {pull_requests.MAX_DESCRIPTION_BYTES} bytes at most.")
        work, channel = _work_of(call), call.channel("")
        try:
            # Two calls at once would each open a pull request.
            async with (
                work.lock,
                call.workspaces.proposing(work.repository, work.checkout, channel.id) as proposal,
            ):
                return await self._propose(call, work, channel, proposal)
        except Diverged as error:
            raise ToolError(
                f"Nothing was pushed: {error}, and pushes are never forced. "
                "Run `git pull --no-rebase`, and call this again."
            ) from None
        except (GitError, OSError) as error:
            raise ToolError(f"Nothing was pushed. Your commits are kept. {error}") from None

    async def _propose(self, call: Call, work: Work, channel: Channel, proposal: Proposal) -> Json:
        branch, commits = work.checkout.branch, proposal.commits
        warnings = [
            *["Uncommitted changes are not included."] * proposal.export.has_uncommitted,
            *[f"HEAD has commits that {branch} lacks. To include them, run `git switch -C {branch}`."]
            * proposal.export.has_commits_elsewhere,
        ]
        if commits is None:
            raise ToolError(
                " ".join([f"{branch} has no commit to propose. Commit your work first.", *warnings])
            )
        address = work.repository.remote.address_on(call.relay.address.public_http)
        earlier = await _open_request(call, address, work) if address else None
        if address and not earlier and not _is_public(channel):
            await self._confirm(work)
        _work_of(call)  # The turn may have ended meanwhile.
        link = await call.workspaces.push(commits, work.checkout, channel.id)
        result: Json = {"status": "pushed", "branch": branch, "commit": commits.tip}
        result |= {"warnings": warnings} if warnings else {}
        if earlier and earlier.tip == commits.tip:
            return result | {"status": "up to date", "link": pull_requests.link(earlier.address, earlier.id)}
        if address:
            try:
                request = await self._publish(call, work, channel, proposal, commits.tip, address, earlier)
            except RelayError as error:
                raise ToolError(f"{branch} is pushed, but the relay took no pull request: {error}") from None
            link = pull_requests.link(address, request.id)
            result["status"] = "updated" if earlier else "opened"
        verb = "Updated the pull request" if earlier else "Opened a pull request" if address else "Pushed"
        lines = [f"{verb}: {self.title}", f"Branch `{branch}` at `{commits.tip[:12]}`", link]
        await send_text(call, "\n".join(filter(None, lines)), _place(call))
        if address:
            await self._post_diff(call, work, proposal, commits)
        return result | ({"link": link} if link else {})

    async def _confirm(self, work: Work) -> None:
        shown = code_block(f"{self.title}\n\n{self.description}".strip())
        detail = (
            "This conversation is private, but everyone in the community can read a pull request's title and "
            f"description, and its reviews. These would be mine:\n{shown}"
        )
        decision = await work.ask(Question(QuestionKind.ELICITATION, self.title, detail, (_YES_OR_NO,)))
        if decision.content.get(_YES_OR_NO.name) != "yes":
            raise ToolError(
                "Nothing was pushed. From a private conversation, a person who asked must confirm a pull "
                "request, and none has. Do not call this again until somebody asks you to."
            )

    async def _publish(
        self,
        call: Call,
        work: Work,
        channel: Channel,
        proposal: Proposal,
        tip: str,
        address: str,
        earlier: PullRequest | None,
    ) -> PullRequest:
        identity, now = call.signer, call.relay.now()
        tags = pull_requests.tip_tags(address, work.repository.remote.url, tip, proposal.base)
        if earlier:
            # The app shows the newest update, and dates are whole seconds.
            at = max(now, earlier.updated_at + 1)
            tags += [["E", earlier.id], ["P", identity.pubkey], *identity.attestation]
            # From a private conversation, only the words that were confirmed are published.
            text = self.description if _is_public(channel) else ""
            await call.relay.publish(identity.sign(kinds.PULL_REQUEST_UPDATE, text, tags, at=at), Lane.REPLY)
            request = earlier._replace(tip=tip, updated_at=at)
            await call.store.run(checkouts.save_request, request)
            return request
        tags += [["subject", self.title], ["branch-name", work.checkout.branch]]
        tags += [["target-branch", proposal.target]] if proposal.target else []
        tags += [["h", channel.id]] if _is_public(channel) else []
        event = identity.sign(kinds.PULL_REQUEST, self.description, [*tags, *identity.attestation], at=now)
        thread = _place(call).thread
        root = thread.root if thread and not channel.is_dm else None
        request = PullRequest(event.id, address, work.conversation, channel.id, root, tip, now, now)
        # The row comes first: after a crash in between, the next call finds out from the relay.
        await call.store.run(checkouts.save_request, request)
        await call.relay.publish(event, Lane.REPLY)
        return request

    async def _post_diff(self, call: Call, work: Work, proposal: Proposal, commits: Received) -> None:
        diff, branch = await commits.diff(proposal.base, pull_requests.MAX_DIFF_BYTES), work.checkout.branch
        if not diff.text:
            return
        tags: list[Tag] = [["repo", work.repository.remote.url], ["commit", commits.tip]]
        tags += [["description", self.title], ["alt", f"Diff: {self.title}"]]
        tags += [["branch", branch, proposal.target]] if proposal.target else []
        tags += [["truncated", "true"]] if diff.is_cut else []
        to = replace(_place(call), kind=kinds.DIFF)
        post = compose(call.signer, Purpose.TOOL, diff.text, to, extra_tags=tags)
        await call.sender.send(post, call.scope.turn, timeout=DELIVERY_SECONDS)


def _work_of(call: Call) -> Work:
    if not call.is_current():
        raise ToolError(NO_TURN)
    if call.scope.work is None or call.scope.trust.is_outsider:
        raise ToolError(_NO_CHECKOUT)
    return call.scope.work


def _place(call: Call) -> Destination:
    assert call.scope.destination
    return call.scope.destination


def _is_public(channel: Channel) -> bool:
    return channel.type in (ChannelType.STREAM, ChannelType.FORUM) and not channel.private


async def _open_request(call: Call, address: str, work: Work) -> PullRequest | None:
    """The conversation's pull request, unless that has been merged or closed."""
    request = await call.store.run(checkouts.latest_request, address, work.conversation)
    if request is None:
        return None
    me = call.relay.identity.pubkey
    statuses = {"kinds": list(kinds.PULL_REQUEST_STATUSES), "authors": [me, pull_requests.owner_of(address)]}
    filters = [{"ids": [request.id], "kinds": [kinds.PULL_REQUEST]}, statuses | {"#e": [request.id]}]
    events = await call.relay.query(filters, Lane.REPLY, strong=True)
    return request if pull_requests.is_open(request.id, address, me, events) else None
