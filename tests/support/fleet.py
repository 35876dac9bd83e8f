"""Many agents: a folder of their files, and the scene of a test of `--agents-dir`."""

from tests.support.gateway import agent_variables
from tests.support.people import keys_for
from tests.support.waiting import until


class AgentsFolder:
    def __init__(self, path):
        self.path = path
        path.mkdir()
        self.settings = {"keys": None, "BUZZ_GATEWAY_AGENTS_DIR": path}
        """For `Gateways.start`."""

    def file(self, name):
        return self.path / f"{name}.env"

    def add(self, name, keys=None, **variables):
        """Writes the agent's file in one step, and returns its keys."""
        keys = keys or keys_for(name)
        lines = (f"{variable}='{value}'\n" for variable, value in (agent_variables(keys) | variables).items())
        draft = self.path / "draft"
        draft.touch(0o600)
        draft.write_text("".join(lines))
        draft.replace(self.file(name))
        return keys


class Team:
    """Agents in one folder and one channel, served by gateways on the test's own loop."""

    def __init__(self, chat, path):
        self.chat = chat
        self.folder = AgentsFolder(path)

    def add(self, name, keys=None, **variables):
        keys = keys or keys_for(name)
        self.chat.relay.add_member(self.chat.channel, keys, "bot")
        return self.folder.add(name, keys, **variables)

    async def start(self, **options):
        return await self.chat.start(**self.folder.settings, **options)

    async def ask(self, agent, text="hello"):
        """Returns the answer's text."""
        return (await self.chat.answer(self.chat.say(text, to=agent), agent, timeout=30)).content


def running(gateway):
    """The agents that would answer, by name. A restart gives an agent a new runner."""
    members = gateway.fleet.members.values()
    return {member.settings.name: member.runner for member in members if member.problem is None}


async def serves(gateway, *names):
    """Waits until exactly these agents would answer, and no other is on its way in or out."""

    def is_settled():
        active = [member for member in gateway.fleet.members.values() if member.task]
        return len(active) == len(names) and running(gateway).keys() == set(names)

    await until(is_settled, 30)
    return running(gateway)


async def ticks(gateway):
    """Returns once the fleet has looked at the folder and the store afresh, and has acted on them."""
    for _ in range(3):
        await until(lambda before=gateway.fleet._counted_at: gateway.fleet._counted_at != before, 30)
