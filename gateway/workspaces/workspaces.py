"""One agent's checkouts: having one ready for each turn, pushing from it, and removing those that are old."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import structlog

from gateway.config.live import LiveSettings
from gateway.model.clock import Clock
from gateway.model.outcome import Failure, FailureKind, WorkerError
from gateway.model.plan import TurnPlan
from gateway.model.repository import Checkout, Repository, RepositoryFolder
from gateway.nostr.identity import Identity
from gateway.nostr.ids import ChannelId
from gateway.relay.address import RelayAddress
from gateway.store import backlog, checkouts, conversations
from gateway.store.checkouts import StoredCheckout
from gateway.store.database import AgentStore
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import AgentMetrics
from gateway.workers.confinement import Confinement
from gateway.workspaces.checkout import Export, WorkTree
from gateway.workspaces.git import Access, GitError, access_to
from gateway.workspaces.mirror import Mirror, Received

log = structlog.get_logger()

MAX_CHECKOUTS = 50
MAX_UNUSED_SECONDS = 14 * 86400
_SWEEP_SECONDS = 3600


class Ready(NamedTuple):
    checkout: Checkout
    is_new: bool
    """Whether its folder has just been made. A session that was open in an earlier one is of no use."""
    left_work_behind: bool


class Proposal(NamedTuple):
    """A checkout's branch, checked and ready to be pushed."""

    export: Export
    commits: Received | None
    """None if it has nothing that the default branch lacks."""
    target: str | None
    base: str | None


class Workspaces:
    def __init__(
        self,
        settings: LiveSettings,
        store: AgentStore,
        relay: RelayAddress,
        identity: Identity,
        metrics: AgentMetrics,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._store = store
        self._relay = relay
        self._identity = identity
        self._metrics = metrics
        self._clock = clock
        self._mirrors: dict[RepositoryFolder, Mirror] = {}
        self._locks: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()
        self._added = asyncio.Event()

    async def prepare(self, plan: TurnPlan) -> Ready:
        """Fetch the plan's repository, and make its checkout if that is missing. Raises WorkerError."""
        assert plan.checkout
        try:
            async with self._lock(plan.checkout):
                return await self._prepare(plan)
        except (GitError, OSError) as error:
            raise WorkerError(Failure(FailureKind.REPOSITORY, str(error))) from None

    async def note_work(self, plan: TurnPlan) -> None:
        """Call after a turn, so that another replica can tell whether anything stayed on this one."""
        if not (plan.checkout and plan.channel and self._store.database.is_shared):
            return
        tree = self._tree(plan.checkout, plan.channel.id)
        try:
            if tree.exists:
                await self._note_unpushed(plan.checkout, has_any=await tree.has_unpushed_work())
        except (GitError, OSError) as error:
            log.warning("checkout_unreadable", turn=plan.id, error=str(error))

    @contextlib.asynccontextmanager
    async def proposing(
        self, repository: Repository, checkout: Checkout, channel: ChannelId
    ) -> AsyncIterator[Proposal]:
        """Raises GitError."""
        mirror = self._mirror(repository)
        target = await mirror.fetch_default_branch()
        async with self._tree(checkout, channel).exporting() as export:
            if export.tip is None:
                yield Proposal(export, None, target, None)
                return
            async with mirror.receiving(export.tip, export.pack) as commits:
                base = await commits.merge_base(target)
                yield Proposal(export, None if base == commits.tip else commits, target, base)

    async def push(self, commits: Received, checkout: Checkout, channel: ChannelId) -> str | None:
        """Returns the link that the host printed. Raises GitError."""
        try:
            link = await commits.mirror.push(commits, checkout.branch)
        except GitError:
            self._metrics.pushes.inc("failed")
            raise
        self._metrics.pushes.inc("pushed")
        # This only lets the checkout see that its branch was pushed.
        with contextlib.suppress(GitError):
            await self._tree(checkout, channel).fetch()
        return link

    async def run(self) -> None:
        while True:
            await self.sweep()
            await self._clock.wait(self._added, self._clock.now() + _SWEEP_SECONDS)

    async def sweep(self) -> None:
        """Remove checkouts, oldest first, while there are too many or they have been unused for too long."""
        parent = self._settings.now.layout.repositories
        stored: list[StoredCheckout] = []
        for folder, names in (await asyncio.to_thread(_on_disk, parent)).items():
            stored += await self._store.run(checkouts.find, folder, names)
        count = len(stored)
        for each in sorted(stored, key=lambda each: each.used_at):
            if count > MAX_CHECKOUTS or each.used_at < self._clock.now() - MAX_UNUSED_SECONDS:
                count -= await self._remove(
                    each, Checkout(RepositoryFolder(parent / each.repository), each.branch)
                )
        self._metrics.checkouts.set(count)
        if stored:
            await self._store.run(checkouts.prune)

    async def _prepare(self, plan: TurnPlan) -> Ready:
        assert plan.repository
        assert plan.checkout
        assert plan.channel
        folder, mirror = plan.repository.folder, self._mirror(plan.repository)
        before = next(
            iter(await self._store.run(checkouts.find, folder.root.name, [plan.checkout.name])), None
        )
        # The branch keeps its name when the agent gets another.
        tree = self._tree(Checkout(folder, before.branch) if before else plan.checkout, plan.channel.id)
        is_new, was_here = not tree.exists, tree.exists or tree.checkout.bundle.exists()
        if is_new:
            default_branch = await mirror.fetch_default_branch()
        else:
            await mirror.fetch()
        holder = _holder(folder)
        has_moved = before is not None and before.holder != holder
        left_work = bool(before and before.may_have_unpushed and (has_moved or not was_here))
        if is_new:
            await tree.make(default_branch)
        if has_moved and was_here and not await tree.catch_up():
            default_branch = await mirror.fetch_default_branch()
            bundle = await tree.remove(to_restore=False)
            log.warning("checkout_replaced", branch=tree.checkout.branch, bundle=bundle and str(bundle))
            await tree.make(default_branch)
            is_new, left_work = True, left_work or bundle is not None
        names = (
            folder.root.name,
            plan.checkout.name,
            plan.conversation,
            plan.channel.id,
            tree.checkout.branch,
        )
        await self._store.run(checkouts.save, StoredCheckout(*names, holder, True, self._clock.now()))
        if is_new:
            log.info("checkout_made", turn=plan.id, branch=tree.checkout.branch, path=str(tree.checkout.path))
            self._added.set()
        return Ready(tree.checkout, is_new, left_work)

    async def _remove(self, stored: StoredCheckout, checkout: Checkout) -> bool:
        # A turn that is claimed after the look at the store waits for the lock, and then restores the checkout.
        async with self._lock(checkout):
            if await self._store.run(_is_in_use, stored):
                return False
            try:
                bundle = await self._tree(checkout, stored.channel).remove()
                await self._note_unpushed(checkout, has_any=bundle is not None)
            except (GitError, OSError) as error:
                log.warning("checkout_kept", path=str(checkout.path), error=str(error))
                self._metrics.checkout_removals.inc("kept")
                return False
        log.info("checkout_removed", branch=checkout.branch, bundle=bundle and str(bundle))
        self._metrics.checkout_removals.inc("saved" if bundle else "removed")
        return True

    async def _note_unpushed(self, checkout: Checkout, *, has_any: bool) -> None:
        which = (checkout.folder.root.name, checkout.name, _holder(checkout.folder))
        await self._store.run(checkouts.note_unpushed, *which, has_any=has_any)

    def _lock(self, checkout: Checkout) -> asyncio.Lock:
        return self._locks.setdefault(checkout.path, asyncio.Lock())

    def _tree(self, checkout: Checkout, channel: ChannelId) -> WorkTree:
        settings = self._settings.for_channel(channel)
        place = Confinement(settings, settings.programs[0], is_guest=False, repository=checkout.folder)
        return WorkTree(checkout, place.run)

    def _mirror(self, repository: Repository) -> Mirror:
        """One for each folder, even if the login in its URL changes."""
        mirror = self._mirrors.setdefault(repository.folder, Mirror(repository, self._access))
        mirror.repository = repository
        return mirror

    def _access(self, repository: Repository) -> Access:
        authorities = None
        if text := self._settings.now.relay_authorities:
            (authorities := repository.folder.root / "authorities.pem").write_text(text)
        return access_to(repository.remote, self._relay, self._identity, authorities)


def _is_in_use(tx: Tx, stored: StoredCheckout) -> bool:
    name = stored.conversation
    is_used_since = checkouts.find(tx, stored.repository, [stored.name]) != [stored]
    return (
        is_used_since or name in backlog.running_conversations(tx) or conversations.has_background(tx, name)
    )


def _on_disk(parent: Path) -> dict[str, list[str]]:
    """The names of the checkouts, by their repository's folder."""
    found: dict[str, list[str]] = {}
    for path in parent.glob("*/checkouts/*"):
        if path.name.isalnum() and path.name.isascii():
            found.setdefault(path.parents[1].name, []).append(path.name)
    return found


def _holder(folder: RepositoryFolder) -> str:
    """Tells this copy of a repository from another replica's. A replica's own id changes at each start."""
    file = folder.root / "holder"
    if not file.exists():
        file.write_text(secrets.token_hex(8))
    return file.read_text()
