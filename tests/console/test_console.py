"""The console over HTTP. test_browser.py has what only a browser can show."""

import html
import re
import time

import aiohttp
import pytest
from yarl import URL

from gateway.admin import status
from gateway.console.actions import ACTIONS
from gateway.console.server import Store, serving
from gateway.model.channel import Channel, ChannelType
from gateway.model.reasons import Dead
from gateway.store import channels, roster, spending, turns
from gateway.store.engine import MOVED_FILE, open_engine
from tests.console.sample import ERROR, team
from tests.store.bench import Bench, entry, hex_of
from tests.store.sample import add_schedule, add_turn
from tests.support.people import CHANNEL
from tests.support.postgres import database_url, postgres  # noqa: F401

on_sqlite = pytest.mark.parametrize("database_url", [None], ids=["sqlite"])


class Visitor:
    def __init__(self, http, link):
        self.http, self.link = http, URL(link)

    async def ask(self, method, path, **options):
        async with self.http.request(method, self.link.join(URL(path, encoded=True)), **options) as response:
            return response, await response.text()

    async def get(self, path, status=200):
        response, page = await self.ask("GET", path)
        assert response.status == status, (path, page)
        return page

    async def press(self, path, *fields, **named):
        """Returns the text of the page that follows."""
        csrf = re.search(r'name="csrf" value="(\w+)"', await self.get("/"))[1]
        return words((await self.ask("POST", path, data=[("csrf", csrf), *fields, *named.items()]))[1])

    async def crawl(self):
        """The first page of each kind that a link leads to."""
        pages, waiting, kinds = {}, ["/"], set()
        for path in waiting:
            if (kind := re.sub(r"(?<=[s]/)\w+|(?<!by)=[^&]*", "", path)) not in kinds:
                kinds.add(kind)
                response, pages[path] = await self.ask("GET", path)
                assert response.status in ((200, 404) if path.startswith("/why") else (200,)), path
                waiting += map(html.unescape, re.findall(r'(?:href|src)="([^#][^"]*)"', pages[path]))
        return pages


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


@pytest.fixture
def engine(tmp_path, database_url):  # noqa: F811
    engine = open_engine(tmp_path, database_url)
    yield engine
    engine.dispose()


@pytest.fixture
def agents(engine):
    with team(engine, turns_a_day=1) as agents:
        yield agents


@pytest.fixture
async def stranger(engine, tmp_path, database_url):  # noqa: F811
    async with (
        serving(Store(tmp_path, database_url), ("127.0.0.1", 0), other_hosts=["Proxy.example"]) as link,
        aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as http,
    ):
        yield Visitor(http, link)


@pytest.fixture
async def operator(stranger):
    await stranger.get(str(stranger.link))
    return stranger


def paused(agent):
    return [each["name"] for each in agent.direct(status.status, now=0)["agents"] if each["paused"]]


@on_sqlite
async def test_without_the_token_everything_is_401_and_nothing_changes(agents, operator):
    paths = [*await operator.crawl(), "/nothing", "/?token=", "/?token=wrong", "/?token=%ff%00"]
    (cookie,) = operator.http.cookie_jar
    operator.http.cookie_jar.update_cookies({cookie.key: "0" * 64}, operator.link)

    for path in paths:
        assert "scout" not in await operator.get(path, 401)
    for path in (*ACTIONS, "/login"):
        assert (await operator.ask("POST", path, data={"all": "yes"}))[0].status == 401
    for media_type in ("multipart/form-data", "application/x-www-form-urlencoded"):
        response, _ = await operator.ask("POST", "/login", data=b"\xff", headers={"Content-Type": media_type})
        assert response.status == 401
    assert paused(agents["scout"]) == []


@on_sqlite
async def test_the_login_sets_a_strict_cookie_that_is_not_the_token(stranger):
    token = stranger.link.query["token"]
    response, _ = await stranger.ask("POST", "/login", data={"token": token}, allow_redirects=False)

    cookie = response.headers["Set-Cookie"]
    assert ("HttpOnly" in cookie, "SameSite=Strict" in cookie, token in cookie) == (True, True, False)
    response, page = await stranger.ask("GET", "/")
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert (response.status, token in page) == (200, False)


@on_sqlite
async def test_only_our_own_host_names_are_answered(operator):
    hosts = {"localhost:1": 200, "[::1]": 200, "proxy.example": 200}
    hosts |= dict.fromkeys(["other.example", "127.0.0.1.other.example", "192.0.2.1", "[", ""], 403)

    for host, expected in hosts.items():
        assert (await operator.ask("GET", "/", headers={"Host": host}))[0].status == expected, host


@on_sqlite
async def test_an_action_needs_the_forms_token_and_a_post(agents, operator):
    for path in ACTIONS:
        for csrf in ({}, {"csrf": "0" * 64}):
            assert (await operator.ask("POST", path, data={"all": "yes", **csrf}))[0].status == 403
        await operator.get(f"{path}?all=yes", 405)
    assert paused(agents["scout"]) == []
    assert "Paused 5 agents" in await operator.press("/pause", all="yes", back="//127.0.0.1:1/")


async def test_other_peoples_text_stays_text_on_every_page(agents, operator):
    text, scout = "`<i x=\"'>\u202e{{7*7}}`", agents["scout"]
    scout(channels.save, [Channel(CHANNEL, ChannelType.STREAM, text)], {CHANNEL: 0})
    scout(turns.remember_names, dict.fromkeys(map(hex_of, ("owner", "stranger")), text))
    scout(roster.change, report={"problem": text, "model": text, "warnings": [text]})
    scout.direct(roster.set_broken, "replica", {text: text})
    scout.now -= 100
    asked = scout.add(entry(text))
    scout.fail("bad", Dead.EXHAUSTED, text)
    add_turn(scout, "abc", at=scout.now, model=text, usd=100)

    pages = await operator.crawl()
    for path in (
        f"/why?id={asked.event.id}",
        f"/agents/{scout.pubkey}",
        "/history?since=1d&channel=" + CHANNEL,
    ):
        pages[path] = await operator.get(path)

    assert [path for path, page in pages.items() if "<i " in page or "\u202e" in page] == []
    shown = {re.match(r"/[\w-]*/?", path)[0] for path, page in pages.items() if "&lt;i x=" in page}
    assert shown == {
        "/",
        "/agents/",
        "/history",
        "/refusals",
        "/why",
        "/dead-letters",
        "/dead-letters/",
        "/usage",
    }
    assert "<i " not in await operator.get("/history?channel=%3Ci+x%3E", 400)


@on_sqlite
async def test_agents_that_need_attention_come_first(agents, operator):
    page = await operator.get("/")

    assert re.findall(r"<b>(\w+)</b></a>", page) == ["reviewer", "triage", "docs", "oncall", "scout"]
    assert "Need attention 1 of 5" in words(page)
    assert "see <code>buzz-gateway dead-letters list</code>" in page


async def test_pause_resume_and_cancel(agents, operator):
    scout = agents["scout"]
    assert "Paused scout." in await operator.press("/pause", agent=scout.pubkey)
    assert paused(scout) == ["scout"]
    assert "Paused scout." not in await operator.get("/")
    assert "Choose an agent" in await operator.press("/pause")
    await operator.press("/resume", agent="scout")
    assert paused(scout) == []

    page = await operator.press("/cancel", agent="scout", turn="feedfacefeedface", back="/agents/scout")
    assert "Cancelled 1 running turn and 1 message." in page
    assert [row.state for row in scout.rows()] == ["refused", "cancelled"]


async def test_dead_letters_are_replayed_and_dropped_by_choice_or_by_filter(agents, operator):
    page = await operator.get("/dead-letters")
    first, second, _ = re.findall(r'name="id" value="(\w+)"', page)
    assert ERROR in page

    assert "nothing was changed" in await operator.press("/drop")
    assert "Dropped 0" in await operator.press("/drop", all="yes", agent="scout")
    assert "Replayed 2 dead letters" in await operator.press("/replay", ("id", first), ("id", second))
    assert "Dropped 1 dead letter " in await operator.press("/drop", all="yes", reason="auth")
    assert [row.state for row in agents["reviewer"].rows()] == ["queued", "queued", "cancelled"]
    await operator.get(f"/dead-letters/{first}", 404)


@on_sqlite
async def test_dropping_all_spares_a_letter_that_came_after_the_page(agents, operator):
    shown = re.search(r'name="all" value="(\w+)"', await operator.get("/dead-letters"))[1]
    agents["docs"].now += 100
    agents["docs"].add(entry())
    agents["docs"].fail("later", Dead.EXHAUSTED, "unseen error")

    page = await operator.press("/drop", all=shown, back="/dead-letters?page=2")

    assert "Dropped 3 dead letters" in page
    assert "unseen error" in page


@on_sqlite
async def test_a_story_is_found_by_a_link_or_a_turns_id(agents, operator):
    refused, running = (row.event_id for row in agents["scout"].rows())
    link = URL("/why").with_query(id=f" buzz://message?channel={CHANNEL}&id={refused} ")

    assert "neither the owner nor" in await operator.get(str(link))
    assert running in await operator.get("/why?id=FEEDFACE")
    assert "no record" in await operator.get("/why?id=" + "0" * 64, 404)


@on_sqlite
async def test_following_the_pages_shows_each_row_once(agents, operator, monkeypatch):
    monkeypatch.setattr("gateway.console.pages.PAGE_SIZE", 2)
    for path, row, count in (
        ("/", r"<b>(\w+)</b></a>", 5),
        ("/history?agent=docs&since=1y", r"/why\?id=(\w+)", 30),
        ("/dead-letters", r'name="id" value="(\w+)"', 3),
        ("/usage?by=person", r"person=(\w+)", 5),
        ("/agents/docs", r"&amp;channel=([\w-]+)", 4),
    ):
        rows = []
        while path:
            page = await operator.get(html.unescape(path))
            found = re.findall(row, page)
            assert len(found) <= 2
            rows += found
            path = next(iter(re.findall(r'rel="next" href="([^"]+)"', page)), None)
        assert len(rows) == len(set(rows)) == count, row


@on_sqlite
async def test_an_empty_store_says_what_to_do_and_an_unreported_cost_is_unknown(engine, operator):
    for path in ("/", "/history", "/refusals", "/dead-letters", "/usage"):
        assert 'class="empty"' in await operator.get(path)

    add_turn(agent := Bench(engine), "abc", at=0)
    agent.now = time.time()
    agent(spending.add, spending.Spent(turns=1))

    assert "Tokens today unknown Cost today unknown" in words(await operator.get("/agents/ada"))
    for path in ("/history?since=0", "/usage?since=0", "/usage?since=0&measure=usd"):
        text = words(await operator.get(path))
        assert ("unknown" in text, "$" in text) == (True, False), path


async def test_bad_input_is_explained(operator):
    for path, problem in {
        "/history?since=soon": "“Since” is neither",
        "/history?agent=%00%ff": "names no agent",
        "/history?after=%00": "not an id",
        "/refusals?page=" + "9" * 30: "“Page” is not",
        "/usage?by=colour": "none of day",
        "/why": "not an id",
    }.items():
        assert problem in await operator.get(path, 400)
    for path in ("/agents/%ff", "/dead-letters/%00", "/nothing"):
        await operator.get(path, 404)
    for path in ("/usage?since=999999999y", "/usage?since=9999-01-01", "/refusals?reason=%00&page=999999"):
        await operator.get(path)


@on_sqlite
async def test_a_store_that_was_moved_is_not_shown(operator, tmp_path):
    (tmp_path / MOVED_FILE).write_text("another database")

    assert "was moved to another database" in await operator.get("/", 503)


async def test_an_agents_schedules_are_shown_as_text_and_can_be_cancelled(agents, operator):
    add_schedule(agents["docs"], "ab" * 6, text="<b>Sum up</b>")
    page = await operator.get("/agents/docs")
    assert "&lt;b&gt;Sum up" in page
    assert "Repeats at 09:00 on Monday through Friday (Europe/Berlin)" in page

    after = await operator.press("/unschedule", agent="docs", id="ab" * 6, back="/agents/docs")

    assert f"Cancelled schedule {'ab' * 6}." in after
    assert "Sum up" not in after
