"""A small Hugging Face Hub on loopback, which serves folders and counts what it sends."""

import hashlib
import json
import re
import select
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import parse_qs

LFS_BYTES = 2**16  # Weights, and any larger file, are listed as being in Git LFS.


def commit_of(folder):
    return hashlib.sha1(bytes(folder)).hexdigest()


class Hub(ThreadingHTTPServer):
    """Serves the folders in `repos` as Hub repositories, from a thread, until its context exits."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos = {}  # Folders by repo id. To make a new commit, put another folder here.
        self.commits = {}  # The folders that have been listed, by commit.
        self.searches = []  # The parameters of each.
        self.gated = set()  # The ids of repos whose files are refused with 401.
        self.sent = []  # The repo, file and number of bytes of each answer.
        # Injects faults: called before each file is sent, with the first byte asked for. It may
        # block, or return a status and headers, "drop" for no answer, or "break" for half the body.
        self.inject_fault = lambda repo, name, start: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignore broken connections: tests kill nodes in mid-download."""

    def environment(self):
        """The variables that make a node download from this hub."""
        url = f"http://127.0.0.1:{self.server_port}"
        return {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "no_proxy": "127.0.0.1"}

    def bytes_sent(self, repo, suffix=""):
        return sum(
            size
            for sent_repo, name, size in self.sent
            if sent_repo == repo and name.endswith(suffix)
        )


class _Handler(BaseHTTPRequestHandler):
    """Answers the Hub's routes for a search, a repo's info and its files, with byte ranges."""

    def do_GET(self):
        hub, (path, _, query) = self.server, self.path.partition("?")
        if path == "/api/models":
            return self._search(parse_qs(query))
        match = re.fullmatch(r"/(api/models|blobs)?/?([^/]+/[^/]+)(?:/\w+/(\w+)/?(.*))?", path)
        route, repo, commit, name = match.groups() if match else (None,) * 4
        if repo not in hub.repos:
            return self._respond(404, {"X-Error-Code": "RepoNotFound"})
        hub.commits[commit_of(hub.repos[repo])] = hub.repos[repo]
        if not (folder := hub.commits.get(commit) if commit else hub.repos[repo]):
            return self._respond(404, {"X-Error-Code": "RevisionNotFound"})
        if route == "api/models":
            siblings = _siblings(folder, with_metadata="blobs" in parse_qs(query))
            info = {"id": repo, "sha": commit_of(folder), "siblings": siblings}
            return self._respond(200, {}, json.dumps(info).encode())
        if repo in hub.gated:
            return self._respond(401, {"X-Error-Code": "GatedRepo"})
        if not route:  # The real Hub redirects to its CDN in the same way.
            return self._respond(302, {"Location": f"/blobs{path}"})
        return self._file(repo, folder / name)

    def _search(self, query):
        """Repos whose ids have the text, the first most popular. Those of mlx/ have its tag."""
        hub, found = self.server, []
        hub.searches.append(query)
        for rank, (repo, folder) in enumerate(hub.repos.items()):
            has_tag = query["filter"] != ["mlx"] or repo.startswith("mlx/")
            if has_tag and query["search"][0].lower() in repo.lower():
                config = json.loads((folder / "config.json").read_text())
                indexed = {key: config[key] for key in config.keys() & {"model_type"}}
                fields = {
                    "downloads": 1000 - rank,
                    "siblings": _siblings(folder),
                    "config": indexed,
                }
                found.append({"id": repo} | {k: fields[k] for k in fields.keys() & query["expand"]})
        return self._respond(200, {}, json.dumps(found[: int(query["limit"][0])]).encode())

    def _file(self, repo, path):
        size = path.stat().st_size
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(span[1]), min(int(span[2]) + 1, size)) if span else (0, size)
        fault = self.server.inject_fault(repo, path.name, start)
        if isinstance(fault, tuple):
            return self._respond(*fault)
        if fault == "drop":
            return None
        headers = {"Content-Range": f"bytes {start}-{stop - 1}/{size}"} if span else {}
        length = (stop - start) // 2 if fault == "break" else stop - start
        self.server.sent.append((repo, path.name, length))
        self._respond(206 if span else 200, headers | {"Content-Length": stop - start})
        with path.open("rb") as file:
            return length and self.connection.sendfile(file, start, length)

    def _respond(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _siblings(folder, with_metadata=False):
    """A repo's files, in the shape that huggingface_hub's ModelInfo reads."""
    found = []
    for path in filter(Path.is_file, folder.rglob("*")):
        found.append(entry := {"rfilename": str(path.relative_to(folder))})
        if with_metadata:
            size = len(data := path.read_bytes())
            if path.suffix == ".safetensors" or size > LFS_BYTES:
                digest = hashlib.sha256(data).hexdigest()
                data = f"oid sha256:{digest}".encode()  # Git has only a pointer.
                entry["lfs"] = {"size": size, "sha256": digest, "pointerSize": len(data)}
            blob = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
            entry |= {"size": size, "blobId": blob}
    return found


class SocksProxy(ThreadingTCPServer):
    """A SOCKS5 proxy on loopback that leads only to `hub`, and counts the bytes that come back."""

    daemon_threads = True

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), _SocksHandler)
        self.target, self.relayed = hub.server_address, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def environment(self):
        """The variables that send all of a node's downloads through this proxy."""
        url = f"socks5://127.0.0.1:{self.server_address[1]}"
        unset = {f"{scheme}_proxy": "" for scheme in ("http", "https", "no")}
        variables = unset | {"all_proxy": url}
        return variables | {name.upper(): value for name, value in variables.items()}


class _SocksHandler(StreamRequestHandler):
    """Relays one connection, if it asks for the hub's address, and closes any other."""

    def handle(self):
        _, methods = self.rfile.read(2)
        self.rfile.read(methods)
        self.wfile.write(b"\5\0")  # No authentication.
        host, port = self.server.target
        if self.rfile.read(10) != b"\5\1\0\1" + socket.inet_aton(host) + port.to_bytes(2, "big"):
            return
        with socket.create_connection(self.server.target) as hub:
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            while True:
                source = select.select([hub, self.connection], [], [])[0][0]
                if not (data := source.recv(2**20)):
                    return
                if source is hub:
                    self.server.relayed.append(len(data))
                (self.connection if source is hub else hub).sendall(data)
