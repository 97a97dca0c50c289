"""A stand-in for the model hub, on loopback. It has one model, some/model."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants, hf_api

OLD, NEW = "a" * 40, "b" * 40


class Hub(ThreadingHTTPServer):
    """`commits` has a folder for each. The tag v1 is at OLD, and the main branch at `main`."""

    def __init__(self, commits):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.commits, self.main = f"http://127.0.0.1:{self.server_port}", commits, NEW
        self.gated, self.failing, self.lists_commits, self.after_sending = False, (), True, lambda: None
        self.silent, self.closing = False, threading.Event()
        self.sent, self.unanswered = [], []


def point_at(url, cache, put=setattr):
    put(hf_api.api, "endpoint", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    values = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
    for name, value in (values | {"HF_HUB_OFFLINE": False}).items():
        put(constants, name, value)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if hub.silent:
            hub.unanswered.append(path)
            hub.closing.wait()
            return
        described = path.startswith("/api/")
        revision, name = (path.partition("/revision/")[2] or "main", "") if described else path.split("/", 5)[-2:]
        known = {OLD: OLD, NEW: NEW} if hub.lists_commits or not described else {}
        commit = (known | {"main": hub.main, "v1": OLD}).get(revision)
        files = {file.name: file for file in hub.commits[commit].iterdir()} if commit else {}
        status, headers, body = 200, {"X-Repo-Commit": commit}, b""
        if not commit:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif "/tree/" in path or not (described or name in files):
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        elif described:
            body = json.dumps({"id": "some/model", "siblings": [{"rfilename": name} for name in files]}).encode()
        elif hub.gated:
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif name in hub.failing:
            status, headers = 403, {}
        else:
            body = files[name].read_bytes()
            if self.command == "GET":
                hub.sent.append(name)
                hub.after_sending()
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
