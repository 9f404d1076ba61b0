"""A stand-in for the Hub's upload and download API, on loopback.

Written from huggingface_hub's source, and never compared with the real Hub. Xet uploads are stored
by hf_xet's own local back end, or accepted over HTTP without being decoded.
"""

import base64
import hashlib
import json
import re
import socket
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_dummyTokenOfTheTests"
REPO = r"([^/]+/[^/]+)"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def is_large(name):
    return name.endswith((".safetensors", ".bin", ".model"))


@dataclass
class File:
    oid: str
    size: int
    data: bytes | None = None  # None for a large file, which is stored apart


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    writable: bool = True
    ignored: tuple = ()
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.commits[git_id(f"{self.head}{files}".encode())] = files


@dataclass
class Fault:
    """What to do to the requests whose "METHOD path" matches."""

    pattern: str
    status: int | None = None
    times: float = 1
    after: bool = False  # do the work, and only then answer with `status`
    headers: dict | None = None
    damage: str | None = None  # "cut" the answer short, "flip" a byte of it, or "drop" the line
    message: str = "injected"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = self.cas_url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.large, self.parts = {}, {}, {}
        self.xet_hashes = {}  # by SHA-256, for the files that hf_xet has stored
        self.faults, self.log = [], []
        self.sent, self.serves_ranges = 0, True  # the bytes of files that were served
        self.redirects = False  # to a CDN for large files, as the real Hub does
        self.part_size, self.role, self.xet_shards = None, "write", 0
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # a client that hangs up

    def go_offline(self):
        """Refuse connections, but hold the port so that nothing else answers on it."""
        self.__exit__()
        self.socket = socket.socket()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)

    def fail(self, *arguments, **settings):
        self.faults.append(Fault(*arguments, **settings))

    def put(self, name, files, **settings):
        """Commit `files` (bytes by name) to a repo, which is made if need be."""
        repo = self.repos.setdefault(name, Repo(**settings))
        added = {path: File(git_id(data), len(data), data) for path, data in files.items()}
        for path in filter(is_large, files):
            self.large[sha256(files[path])] = files[path]
            added[path] = File(sha256(files[path]), len(files[path]))
        repo.commit(repo.files | added)
        return repo

    def read(self, name, path):
        file = self.repos[name].files[path]
        return self.large[file.oid] if file.data is None else file.data

    def count(self, pattern):
        return sum(bool(re.search(pattern, request)) for request in self.log)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.body = self.read_body()
        request = f"{self.command} {path}"
        with hub.lock:
            hub.log.append(request)
            matching = (f for f in hub.faults if f.times and re.search(f.pattern, request))
            fault = next(matching, Fault(""))
            fault.times -= 1
            if fault.after or not (fault.status or fault.damage == "drop"):
                answer = self.route(hub, path)
        if fault.status:
            answer = fault.status, {"error": fault.message}, fault.headers
        self.close_connection = fault.damage in ("cut", "drop")
        if fault.damage != "drop":
            self.answer(*answer, damage=fault.damage)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def read_body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def answer(self, status, data, headers=None, damage=None):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        usual = {"Content-Type": "application/json", "Content-Length": len(data)}
        for key, value in (usual | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if damage == "flip":
            data = data[:-1] + bytes([data[-1] ^ 1])
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if damage == "cut" else data)

    def route(self, hub, path):
        if match := re.fullmatch(r"/storage/(\w+)(?:/(\d+))?", path):  # signed: needs no token
            return self.store(hub, *match.groups())
        if path.startswith("/cdn/"):
            return self.send_file(hub, hub.large[path.removeprefix("/cdn/")], {})
        if re.match(r"/v\d/|/shards", path):
            return self.xet_storage(hub, path)
        if path == "/api/validate-yaml":
            card = json.loads(self.body)["content"]
            bad = re.search(r"^(license: not-a-licence|base_model: [./].*)$", card, re.M)
            return (400, {"errors": [{"message": f"not allowed: {bad[0]}"}]}) if bad else (200, {})
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        reads = self.command in ("GET", "HEAD") and "whoami" not in path
        if token != TOKEN and (token or not reads):
            said = "Invalid credentials in Authorization header"
            return 401, {"error": said}, {"X-Error-Message": said}
        if path == "/api/whoami-v2":
            auth = {"accessToken": {"role": hub.role}}
            return 200, {"name": "me", "orgs": [{"name": "team"}], "auth": auth}
        if path == "/api/repos/create":
            return self.create(hub, json.loads(self.body))
        match = (
            re.fullmatch(rf"/api/models/{REPO}(?:/([\w-]+)/(.*))?", path)
            or re.fullmatch(rf"/{REPO}\.git/info/lfs/objects/(\w+)()", path)
            or re.fullmatch(rf"/{REPO}/(resolve)/(.*)", path)
        )
        repo = hub.repos.get(match[1]) if match else None
        if repo is None or (repo.private and not token):
            return 404 if token else 401, {}, {"X-Error-Code": "RepoNotFound"}
        name, verb, rest = match.groups()
        if not repo.writable and (not reads or verb in ("auth-check", "xet-write-token")):
            return 403, {"error": "You may not write here"}
        revision, _, file = (rest or "main").partition("/")
        commit = repo.head if revision in ("main", "write") else revision
        if commit not in repo.commits:
            return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        self.name, self.file, self.commit = name, file, commit
        return getattr(self, f"on_{verb or 'revision'}".replace("-", "_"))(hub, repo)

    def store(self, hub, oid, part):
        data = self.body
        if part:
            hub.parts[oid, int(part)] = data
            return 200, {}, {"ETag": sha256(data)}
        if self.command == "POST":
            data = b"".join(hub.parts[oid, p["partNumber"]] for p in json.loads(data)["parts"])
        if sha256(data) != oid:
            return 400, {"error": "sha256 mismatch"}
        hub.large[oid] = data
        return 200, {}

    def xet_storage(self, hub, path):
        if path.startswith("/v1/xorbs/"):
            return 200, {"was_inserted": True}
        if path in ("/shards", "/v1/shards"):
            hub.xet_shards += 1
            return 200, {"result": 1}
        return 404, {}

    def create(self, hub, asked):
        owner = asked["organization"] or "me"
        name = f"{owner}/{asked['name']}"
        if owner not in ("me", "team"):
            return 403, {"error": f"You may not make a model under {owner}"}
        status = 409 if name in hub.repos else 200
        hub.repos.setdefault(name, Repo(private=asked.get("visibility") == "private"))
        return status, {"url": f"{hub.url}/{name}"}

    def on_auth_check(self, hub, repo):
        return 200, {}

    on_verify = on_auth_check

    def on_revision(self, hub, repo):
        files = [{"rfilename": path} for path in repo.commits[self.commit]]
        return 200, {
            "id": self.name,
            "sha": self.commit,
            "private": repo.private,
            "gated": repo.gated and "manual",
            "siblings": files,
        }

    def on_tree(self, hub, repo):
        return 200, [
            {"type": "file", "path": path, "size": file.size, "oid": file.oid[:40]}
            | (
                {"lfs": {"oid": file.oid, "size": file.size, "pointerSize": 134}}
                if file.data is None
                else {}
            )
            for path, file in repo.commits[self.commit].items()
        ]

    def on_resolve(self, hub, repo):
        if repo.gated:
            return 403, {}, {"X-Error-Code": "GatedRepo"}
        headers = {"X-Repo-Commit": self.commit}
        if not (file := repo.commits[self.commit].get(self.file)):
            return 404, {}, headers | {"X-Error-Code": "EntryNotFound"}
        headers["ETag"] = f'"{file.oid}"'
        if file.oid in hub.xet_hashes:
            headers["X-Linked-Size"], headers["X-Xet-Hash"] = file.size, hub.xet_hashes[file.oid]
            headers["X-Xet-Refresh-Route"] = f"{hub.url}/api/models/{self.name}/xet-read-token/main"
            return 200, b"", headers
        if hub.redirects and file.data is None and self.command == "GET":
            return 302, b"", headers | {"Location": f"{hub.url}/cdn/{file.oid}?signature=secret"}
        return self.send_file(hub, hub.large[file.oid] if file.data is None else file.data, headers)

    def send_file(self, hub, data, headers):
        status = 200
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and hub.serves_ranges:
            first, last = int(wanted[1]), min(int(wanted[2]), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            status, data = 206, data[first : last + 1]
        hub.sent += len(data) * (self.command == "GET")
        return status, data, headers

    def on_preupload(self, hub, repo):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        return 200, {
            "files": [
                {
                    "path": path,
                    "uploadMode": "lfs" if is_large(path) else "regular",
                    "shouldIgnore": path in repo.ignored,
                    "oid": repo.files[path].oid if path in repo.files else None,
                }
                for path in paths
            ]
        }

    def on_xet_write_token(self, hub, repo):
        grant = {"casUrl": hub.cas_url, "accessToken": "xet_dummy", "exp": int(time.time()) + 3600}
        names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
        return 200, grant, dict(zip(names, grant.values(), strict=True))

    on_xet_read_token = on_xet_write_token

    def on_batch(self, hub, repo):
        objects = json.loads(self.body)["objects"]
        for item in (item for item in objects if item["oid"] not in hub.large):
            place = f"{hub.url}/storage/{item['oid']}"
            upload = {"href": f"{place}?signature=secret"}
            if hub.part_size and item["size"] > hub.part_size:
                parts = range(1, -(-item["size"] // hub.part_size) + 1)
                upload["header"] = {str(part): f"{place}/{part}" for part in parts}
                upload["header"]["chunk_size"] = str(hub.part_size)
            verify = {"href": f"{hub.url}/{self.name}.git/info/lfs/objects/verify"}
            item["actions"] = {"upload": upload, "verify": verify}
        return 200, {"transfer": "basic", "objects": objects}

    def on_commit(self, hub, repo):
        files = dict(repo.files)
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit", repo.head) != repo.head:
                return 412, {"error": "A commit has happened since"}
            if key == "file":
                data = base64.b64decode(value["content"])
                files[value["path"]] = File(git_id(data), len(data), data)
            elif key == "lfsFile":
                by_xet = hub.xet_shards or hub.cas_url.startswith("local:")
                if value["oid"] not in hub.large and not by_xet:
                    return 400, {"error": "LFS object was not uploaded"}
                files[value["path"]] = File(value["oid"], value["size"])
            elif key == "deletedFile":
                del files[value["path"]]
        repo.commit(files)
        url = f"{hub.url}/{self.name}/commit/{repo.head}"
        return 200, {"commitUrl": url, "commitOid": repo.head}
