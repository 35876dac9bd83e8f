import asyncio
import json
import socket

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from yarl import URL

from gateway.workers.sandbox.provider_proxy import ProviderProxy
from gateway.workers.sandbox.providers import CodexProvider, routes_for

KEY = "sk-the-real-key"


class Rig:
    """A provider on loopback, and the proxies of any number of workers."""

    def __init__(self):
        self.requests, self.proxies = [], []
        self.respond = None

    async def upstream(self, request):
        self.requests.append((request.method, request.path_qs, request.headers, await request.read()))
        return await self.respond(request) if self.respond else web.Response(text="ok")

    async def worker(self, key_variable="ANTHROPIC_API_KEY", url_variable="ANTHROPIC_BASE_URL", base=""):
        (route,) = routes_for({key_variable: KEY, url_variable: self.url + base})
        listener = socket.create_server(("127.0.0.1", 0))
        self.proxies.append(proxy := ProviderProxy([route], {}))
        await proxy.serve(listener)
        return proxy.url(listener.getsockname()[1], route), proxy.dummies.get(KEY)

    def post(self, url, **options):
        return self.http.post(URL(url, encoded=True), allow_redirects=False, **options)


@pytest.fixture
async def rig():
    rig = Rig()
    async with RawTestServer(rig.upstream) as server, aiohttp.ClientSession() as rig.http:
        rig.url = f"http://127.0.0.1:{server.port}"
        yield rig
        for proxy in rig.proxies:
            await proxy.close()


@pytest.mark.parametrize(
    ("variables", "path", "header", "scheme"),
    [
        (("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"), "/v1/messages?beta=true", "x-api-key", ""),
        (("CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_BASE_URL"), "/v1/messages", "Authorization", "Bearer "),
        (("OPENAI_API_KEY", "OPENAI_BASE_URL"), "/responses", "Authorization", "Bearer "),
        (
            ("OPENAI_COMPAT_API_KEY", "OPENAI_COMPAT_BASE_URL"),
            "/chat/completions",
            "Authorization",
            "Bearer ",
        ),
        (
            ("GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL"),
            "/v1beta/models/gemini-2.5-pro:streamGenerateContent?alt=sse",
            "x-goog-api-key",
            "",
        ),
    ],
)
async def test_the_real_key_takes_the_dummys_place_and_no_other(rig, variables, path, header, scheme):
    url, dummy = await rig.worker(*variables, base="/base/")
    headers = {header: scheme + dummy, "X-Echo": dummy, "Host": "other.test", "X-HTTP-Method-Override": "PUT"}

    async with rig.post(url + path, headers=headers, data=b"body") as response:
        assert await response.text() == "ok"
    ((method, sent_path, sent, body),) = rig.requests
    assert (method, sent_path, body) == ("POST", "/base" + path, b"body")
    assert (sent[header], sent["X-Echo"], f"http://{sent['Host']}") == (scheme + KEY, dummy, rig.url)
    assert "X-HTTP-Method-Override" not in sent


async def test_only_its_own_worker_is_served(rig):
    (url, dummy), (other_url, other_dummy) = await rig.worker(), await rig.worker()
    with_other_token = str(URL(url).with_path(URL(other_url).path))

    for base, key in ((url, other_dummy), (url, ""), (with_other_token, dummy), (URL(url).origin(), dummy)):
        async with rig.post(f"{base}/v1/messages", headers={"x-api-key": key}) as response:
            assert response.status == 401
    assert rig.requests == []


async def test_only_known_calls_are_passed_on(rig):
    url, dummy = await rig.worker()
    paths = (
        "/v1/files",
        "/v1/messages/batches",
        "/v1/messages/../files",
        "/v1/messages%2f..",
        "//v1/messages",
        "",
    )

    for path in (*paths, "/v1/models"):
        async with rig.post(url + path, headers={"x-api-key": dummy}) as response:
            assert response.status == 404
    assert rig.requests == []


async def test_each_chunk_arrives_before_the_next_is_written_and_a_cut_stays_a_cut(rig):
    received = asyncio.Event()

    async def stream(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"first")
        await received.wait()
        request.transport.abort()
        return response

    rig.respond = stream
    url, dummy = await rig.worker()
    async with rig.post(f"{url}/v1/messages", headers={"x-api-key": dummy}) as response:
        assert await response.content.readany() == b"first"
        received.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


@pytest.mark.parametrize("status", [307, 401, 429])
async def test_an_error_comes_back_without_the_key_and_a_redirect_is_not_followed(rig, status):
    async def refuse(_):
        headers = {"Retry-After": "7", "Location": f"{rig.url}/elsewhere", "X-Key": KEY}
        return web.Response(status=status, headers=headers, text=f"Bad key {KEY}")

    rig.respond = refuse
    url, dummy = await rig.worker()
    async with rig.post(f"{url}/v1/messages", headers={"x-api-key": dummy}) as response:
        assert (response.status, await response.text()) == (status, f"Bad key {dummy}")
        assert (response.headers["Retry-After"], response.headers.get("X-Key")) == ("7", None)
    assert len(rig.requests) == 1


async def test_a_provider_that_is_down_is_a_bad_gateway(rig):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        rig.url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        url, dummy = await rig.worker()
        async with rig.post(f"{url}/v1/messages", headers={"x-api-key": dummy}) as response:
            assert response.status == 502


async def test_a_local_server_with_no_key_is_reached_too(rig):
    url, _ = await rig.worker("UNUSED", "OPENAI_COMPAT_BASE_URL", base="/v1")

    async with rig.post(f"{url}/chat/completions", headers={"Authorization": "Bearer none"}) as response:
        assert response.status == 200
    assert rig.requests[0][1] == "/v1/chat/completions"


def test_each_key_goes_to_its_own_providers_host_whoever_adds_the_version():
    anthropic, openai = routes_for({"ANTHROPIC_API_KEY": "a", "OPENAI_API_KEY": "b", "GROQ_API_KEY": "c"})

    for path in ("/v1/messages", "/messages"):
        assert anthropic.url_for("POST", path) == "https://api.anthropic.com/v1/messages"
    assert openai.url_for("POST", "/responses") == "https://api.openai.com/v1/responses"
    assert openai.url_for("POST", "/messages") is None
    assert (anthropic.keys, openai.keys) == ({"ANTHROPIC_API_KEY": "a"}, {"OPENAI_API_KEY": "b"})


def test_codexs_key_goes_to_the_server_in_its_settings(tmp_path):
    (tmp_path / "config.toml").write_text(
        'model_provider = "own"\n[model_providers.own]\nname = "Own"\n'
        'base_url = "https://llm.test/v1?api-version=3"\nenv_key = "OWN_KEY"\n'
    )
    env = {"OWN_KEY": KEY, "OPENAI_API_KEY": "for-openai", "CODEX_CONFIG": '{"model": "m"}'}
    codex = CodexProvider.read(env, tmp_path / "config.toml")
    openai, own = routes_for(env, codex)

    assert own.url_for("POST", "/responses") == "https://llm.test/v1/responses?api-version=3"
    assert (own.keys, openai.keys, openai.is_official) == (
        {"OWN_KEY": KEY},
        {"OPENAI_API_KEY": "for-openai"},
        True,
    )
    config = json.loads(codex.variables(env, own, "http://proxy", may_search=True)["CODEX_CONFIG"])
    assert (config["model"], config["model_providers"]["own"]["base_url"]) == ("m", "http://proxy")
