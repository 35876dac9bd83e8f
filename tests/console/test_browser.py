"""The console in Chromium: `make browser`. BUZZ_TEST_SCREENSHOTS names a folder for a picture of each page."""

import asyncio
import os
import shutil
from pathlib import Path

import pytest

from gateway.console.server import Store, serving
from gateway.model.reasons import Dead
from gateway.store.engine import open_engine
from tests.console.sample import team
from tests.store.bench import entry
from tests.support.gateway import BIN

if not (PROGRAM := os.environ.get("BUZZ_TEST_BROWSER")):
    pytest.skip("`make browser` runs these", allow_module_level=True)

from playwright.async_api import async_playwright, expect

pytestmark = pytest.mark.timeout(300)
expect.set_options(timeout=30_000)

SCREENS = {
    "light": {"viewport": {"width": 1280, "height": 640}},
    "dark": {"viewport": {"width": 1280, "height": 640}, "color_scheme": "dark"},
    "phone": {"viewport": {"width": 375, "height": 700}, "is_mobile": True},
}


@pytest.fixture
async def browser():
    program = shutil.which(PROGRAM)
    assert program, f"There is no {PROGRAM}. Install Chromium, or name it: make browser CHROMIUM=PATH"
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=program) as it,
    ):
        yield it


@pytest.fixture
def agents(tmp_path):
    engine = open_engine(tmp_path, None)
    with team(engine) as agents:
        yield agents
    engine.dispose()


@pytest.fixture
async def link(agents, tmp_path):
    async with serving(Store(tmp_path, None), ("127.0.0.1", 0)) as link:
        yield link


@pytest.fixture
async def page(browser, link):
    page = await browser.new_page()
    await page.clock.install()
    await page.goto(link)
    return page


def fail_another(agents, error):
    agents["docs"].add(entry())
    agents["docs"].fail("another", Dead.EXHAUSTED, error)


async def refreshed(page):
    await page.evaluate("refresh()")


@pytest.mark.parametrize("screen", SCREENS)
async def test_every_page_fits_and_loads_only_from_the_console(browser, link, agents, screen):
    page, home = await browser.new_page(**SCREENS[screen]), link.partition("?")[0]
    complaints, addresses, letter = [], [], agents["reviewer"].rows()[0]
    await page.goto(link)
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda request: addresses.append(request.url))
    paths = [
        "",
        "agents/scout",
        "agents/triage",
        "history",
        "refusals",
        "dead-letters",
        "usage",
        "usage?by=day",
    ]

    for number, path in enumerate([*paths, f"dead-letters/{letter.letter}", f"why?id={letter.event_id}"]):
        await page.goto(home + path)
        too_wide = "[...document.querySelectorAll('html, .card')].filter(it => it.scrollWidth > it.clientWidth).length"
        if folder := os.environ.get("BUZZ_TEST_SCREENSHOTS"):
            await page.screenshot(path=Path(folder, f"{screen}-{number}.png"), full_page=True)
        if await page.evaluate(too_wide):
            complaints.append(f"/{path} is too wide")

    red = await page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (red < 50) == (screen == "dark")
    assert (complaints, [each for each in addresses if not each.startswith(home)]) == ([], [])


async def test_a_refresh_keeps_ticks_focus_typing_and_selected_text(page, agents):
    await page.get_by_role("link", name="Dead letters").click()
    boxes = page.locator("tbody input")
    await page.get_by_role("searchbox").fill("half an id")
    await boxes.nth(1).check()
    fail_another(agents, "<img src=x onerror=alert(1)>")

    await page.clock.fast_forward(6000)

    await expect(page.get_by_text("<img src=x onerror=alert(1)>")).to_be_visible()
    assert [await box.is_checked() for box in await boxes.all()] == [False, True, False, False]
    await expect(boxes.nth(1)).to_be_focused()
    await expect(page.get_by_role("searchbox")).to_have_value("half an id")

    await page.locator("td bdi").last.select_text()
    fail_another(agents, "later")
    await refreshed(page)
    assert await page.evaluate("String(getSelection())") == "<img src=x onerror=alert(1)>"


async def test_dropping_asks_first(page):
    await page.get_by_role("link", name="Dead letters").click()
    await page.get_by_label("Select all on this page").check()

    await page.get_by_role("button", name="Drop selected").click()  # With no listener, the answer is no.
    page.once("dialog", lambda dialog: dialog.accept())
    await page.get_by_role("button", name="Drop selected").click()

    await expect(page.get_by_role("status")).to_have_text("Dropped 3 dead letters with 3 messages.")


async def test_the_keyboard_is_enough(page):
    for _ in range(20):
        await page.keyboard.press("Tab")
        if await page.evaluate("document.activeElement.ariaLabel") == "Pause reviewer":
            break
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("status")).to_have_text("Paused reviewer.")
    await page.wait_for_load_state()

    await page.keyboard.type("/feedface\n")

    await expect(page.get_by_text("The agent is working on it.")).to_be_visible()


async def test_a_login_by_form_or_from_another_site_works_and_its_end_is_shown(browser, link):
    page, (home, _, token) = await browser.new_page(), link.partition("?token=")
    await page.goto(home)
    assert await page.evaluate("getComputedStyle(document.body).margin") == "0px"
    await page.get_by_label("Token").fill(token)
    await page.keyboard.press("Enter")
    await page.wait_for_selector("#live")
    await page.wait_for_load_state()
    await page.context.clear_cookies()
    await refreshed(page)
    await expect(page.get_by_role("alert")).to_contain_text("log in again")

    await page.goto(f"data:text/html,<a href='{link}'>console</a>")
    await page.get_by_role("link").click()

    await expect(page.get_by_role("heading", name="Agents")).to_be_visible()


async def test_the_demo_answers_a_letter_that_is_replayed_in_its_console(browser):
    demo = await asyncio.create_subprocess_exec(
        BIN / "buzz-gateway", "demo", "--console", stdout=asyncio.subprocess.PIPE
    )
    try:
        await demo.stdout.readuntil(b"The console is at ")
        page = await (await browser.new_context()).new_page()
        await page.goto((await demo.stdout.readline()).decode())
        await page.get_by_role("link", name="Dead letters").click()
        story = await page.context.new_page()
        await story.goto(page.url)
        await story.locator("td a.id").click()
        await story.locator("h2 a.id").click()

        await page.get_by_role("button", name="Replay all 1").click()

        await expect(story.get_by_text("The agent answered it.")).to_be_visible()
    finally:
        demo.terminate()
        assert await demo.wait() == 0
