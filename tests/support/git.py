"""Repositories to test with: a remote on disk, and a host that serves such remotes over loopback HTTP."""

import asyncio
import os
import subprocess

from aiohttp import web

_PERSON = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "Tester"), ("EMAIL", "tester@example.com"))
}
ENVIRONMENT = {**_PERSON, "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}


def sh(folder, script):
    """Run shell commands in a folder, as a person or an agent would. Returns their output."""
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=os.environ | ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.rstrip()


class Origin:
    """A bare repository whose default branch is `trunk`, and a person's clone of it."""

    def __init__(self, path, *, is_empty=False):
        self.path, self.clone = path, path.with_suffix(".clone")
        self.clone.mkdir(parents=True)
        sh(
            self.clone,
            f"git init -q --bare -b trunk '{path}'; git init -q -b trunk; git remote add origin '{path}'",
        )
        if not is_empty:
            self.commit("README", "hello")

    def commit(self, name, text):
        return self.run(f"echo {text} >{name}; git add -A; git commit -qm {name}; git push -q origin HEAD")

    def run(self, script):
        return sh(self.clone, script)

    @property
    def refs(self):
        lines = sh(self.path, "git for-each-ref --format='%(refname) %(objectname)'").splitlines()
        return dict(line.split() for line in lines)


class GitHost:
    """Serves the repositories under `root`. `judge` may answer a request in git's place."""

    def __init__(self, root):
        self.root = root
        self.requests = []
        self.judge = lambda request: None

    async def __aenter__(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self.serve)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def serve(self, request):
        self.requests.append(request)
        if (status := self.judge(request)) is not None:
            return web.Response(status=status, headers={"WWW-Authenticate": "Basic"})
        variables = {
            "GIT_PROJECT_ROOT": str(self.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "tester",
            "PATH_INFO": request.path,
            "QUERY_STRING": request.query_string,
            "REQUEST_METHOD": request.method,
            "CONTENT_TYPE": request.headers.get("Content-Type", ""),
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
        }
        body = await request.content.read()
        backend = await asyncio.create_subprocess_exec(
            "git", "http-backend", env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        backend.stdin.write(body)
        backend.stdin.close()
        head = (await backend.stdout.readuntil(b"\r\n\r\n")).decode()
        headers = dict(line.split(": ", 1) for line in head.strip().splitlines())
        response = web.StreamResponse(status=int(headers.pop("Status", "200")[:3]), headers=headers)
        await response.prepare(request)
        while chunk := await backend.stdout.read(1 << 20):
            await response.write(chunk)
        await backend.wait()
        return response
