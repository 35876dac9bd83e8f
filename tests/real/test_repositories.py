"""Checkouts and pull requests on a real relay, with Claude and the `buzz` CLI. test_gateway.py lists the variables."""

import asyncio
import json
import os
import shutil
import subprocess

import pytest

from gateway.nostr import kinds
from gateway.nostr.threads import thread_of
from tests.real.test_gateway import PATIENCE, claude, model, name, real_relay_only, team  # noqa: F401
from tests.support.git import Origin
from tests.support.real_agents import shell_call
from tests.support.waiting import until

# ruff: noqa: F811
pytestmark = [
    pytest.mark.timeout(600),
    real_relay_only,
    pytest.mark.skipif(not shutil.which("buzz"), reason="the buzz CLI is not on PATH"),
]


class Hosted:
    """A repository of the owner's on the relay, bound to the team's channel."""

    def __init__(self, owner, folder):
        self.owner, self.name, self.origin = owner, f"app-{owner.pubkey[:8]}", Origin(folder / "app.git")
        self.url = f"{owner.http_url}/git/{owner.pubkey}/{self.name}"

    async def create(self, channel):
        await self.owner.send(30617, tags=[["d", self.name], ["name", self.name], ["buzz-channel", channel]])
        # The relay sets the repository up a moment after it has taken the event.
        await until(lambda: self.git(f"push -q {self.url} trunk && echo pushed || :"), PATIENCE, 1)

    def git(self, arguments):
        token = self.owner._token(kinds.HTTP_AUTH, "", [["u", self.url], ["method", "GET"]])
        return self.origin.run(
            f"GIT_TERMINAL_PROMPT=0 git -c 'http.extraHeader=Authorization: {token}' {arguments}"
        )

    @property
    def branches(self):
        return {
            line.split("refs/heads/")[1]: line[:40]
            for line in self.git(f"ls-remote -h {self.url}").splitlines()
        }

    def listed_by_cli(self):
        env = os.environ | {"BUZZ_RELAY_URL": self.owner.http_url, "BUZZ_PRIVATE_KEY": self.owner.keys.nsec}
        command = ["buzz", "pr", "list", "--repo-owner", self.owner.pubkey, "--repo-id", self.name]
        return json.loads(subprocess.run(command, env=env, capture_output=True, check=True).stdout)


def job(file, before=":"):
    work = shell_call("claude", f"{before}; echo {file} >{file}; git add {file}; git commit -qm {file}")
    return f"[[tool {work} then open_pull_request {json.dumps({'title': f'Add {file}', 'description': 'Why.'})}]]"


@claude
@pytest.mark.parametrize("sandbox", ["off", "on"])
async def test_two_threads_at_once_open_two_pull_requests_and_a_review_updates_one(
    team, model, name, sandbox, tmp_path
):
    hosted = Hosted(team.owner, tmp_path)
    await hosted.create(team.channel)
    before = hosted.branches
    gateway = await team.start(
        BUZZ_GATEWAY_REPOSITORY=hosted.url, BUZZ_ACP_AGENTS=2, BUZZ_GATEWAY_SANDBOX=sandbox
    )

    # Neither turn can end before the other has begun.
    meet = "touch {own}.here; until ls ../*/{other}.here; do sleep 0.2; done"
    questions = [await team.ask(job(own, meet.format(own=own, other=other))) for own, other in ("ab", "ba")]
    await asyncio.gather(*(gateway.reaches(each, "done", 3 * PATIENCE) for each in questions))

    listed = [
        {tag[0]: tag[1] for tag in each["tags"]} | {"id": each["id"]} for each in hosted.listed_by_cli()
    ]
    first, _ = listed = sorted(listed, key=lambda each: each["subject"])
    assert [each["subject"] for each in listed] == ["Add a", "Add b"]
    assert hosted.branches == before | {each["branch-name"]: each["c"] for each in listed}
    diffs = await team.owner.wait_for({"kinds": [kinds.DIFF], "#h": [team.channel]}, 2)
    assert {thread_of(each).root: each.content[-3:] for each in diffs} == {
        questions[0].id: "+a\n",
        questions[1].id: "+b\n",
    }

    about = [["e", first["id"], "", "root"], ["a", first["a"]], ["p", team.agent.pubkey]]
    await team.owner.send(kinds.NOTE, job("c"), [*about, ["t", "changes-requested"], ["c", first["c"]]])
    wanted = {"kinds": [kinds.PULL_REQUEST_UPDATE], "authors": [team.agent.pubkey]}
    # Sooner than the next reconciliation, so the review came live.
    (update,) = await team.owner.wait_for(wanted, timeout=50)
    assert (update.value("E"), update.value("c")) == (first["id"], hosted.branches[first["branch-name"]])
    assert len(hosted.listed_by_cli()) == 2
