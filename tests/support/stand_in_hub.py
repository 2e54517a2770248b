"""As much of a model hub as an upload needs, on a loopback port."""

import base64
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub
from huggingface_hub import constants

TOKEN = "stand-in-token"


class _Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        if found := re.match(r"/([^/]+/[^/]+)/resolve/\w+/([^?]+)", self.path):
            repo, is_known = self.server.repos[found[1]], self.headers.get("Authorization") == f"Bearer {TOKEN}"
            if repo["private"] and not is_known:
                return self._send({"error": "Invalid credentials"}, 401, "RepoNotFound")
            if unquote(found[2]) not in repo["files"]:
                return self._send({}, 404, "EntryNotFound")
            return self._send_file(repo["files"][unquote(found[2])])
        found = re.match(r"/api/models/([^/]+/[^/?]+)(/\w+)?", self.path)
        name, rest = found.groups() if found else (None, None)
        if (repo := self.server.repos.get(name)) is None:
            return self._send({"error": "Invalid credentials"}, 401)
        if rest == "/tree":
            return self._send([{"type": "file", "path": path, "size": 1, "oid": "0"} for path in repo["files"]])
        siblings = [{"rfilename": path} for path in repo["files"]]
        self._send({"id": name, "private": repo["private"], "siblings": siblings, "sha": "0" * 40})

    def do_POST(self):
        body, repos = self.rfile.read(int(self.headers["Content-Length"])), self.server.repos
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._send({"error": "Invalid credentials"}, 401)
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'someone'}/{asked['name']}"
            status = 409 if name in repos else 200
            repos.setdefault(
                name, {"private": asked.get("private") or asked.get("visibility") == "private", "files": {}}
            )
            return self._send({"url": f"{self.server.address}/{name}"}, status)
        if "/preupload/" in self.path:
            modes = [
                {"path": one["path"], "uploadMode": "regular", "shouldIgnore": False}
                for one in json.loads(body)["files"]
            ]
            return self._send({"files": modes})
        if found := re.match(r"/api/models/(.+)/commit/", self.path):
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    repos[found[1]]["files"][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del repos[found[1]]["files"][line["value"]["path"]]
            return self._send({"commitUrl": f"{self.server.address}/{found[1]}/commit/1", "commitOid": "1" * 40})
        self._send({})

    def _send_file(self, content):
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def _send(self, value, status=200, error=None):
        self.send_response(status)
        if error:
            self.send_header("X-Error-Code", error)
        self.send_header("Content-Length", str(len(content := json.dumps(value).encode())))
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


@contextmanager
def hub_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.repos, server.address = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def stand_in_hub(monkeypatch, home):
    """Yields its repositories by name. Meanwhile this process can look up and connect to nothing else."""
    connect, look_up = socket.socket.connect, socket.getaddrinfo

    def only_to_it(address):
        if isinstance(address, str) and Path(address).match("nbtrain-*/host"):
            return  # The run's own model host, which writes the export.
        assert tuple(address[:2]) == server.server_address, f"{address} is not the stand-in"

    with hub_server() as server, monkeypatch.context() as patch:
        patch.setattr(socket.socket, "connect", lambda self, to: only_to_it(to) or connect(self, to))
        patch.setattr(socket, "getaddrinfo", lambda *to, **how: only_to_it(to) or look_up(*to, **how))
        # Xet has a client of its own, outside Python's sockets.
        settings = {"ENDPOINT": server.address, "HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_TOKEN_PATH": str(home / "token")}).items():
            patch.setattr(constants, name, value)
        for name, value in {"HF_TOKEN": TOKEN, "NO_PROXY": "*", "no_proxy": "*"}.items():
            patch.setenv(name, value)
        huggingface_hub.close_session()
        try:
            yield server.repos
        finally:
            huggingface_hub.close_session()
