"""One local server that stands in for S3, Google Cloud Storage and the hub, as far as reading goes."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

ROOTS = {"s3": "s3://bucket", "gs": "gs://bucket", "hf": "hf://datasets/org/name"}
WHEN = "2020-01-01T00:00:00.000Z"


class Store(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        address = urlsplit(self.path)
        path, self.query = unquote(address.path), dict(parse_qsl(address.query))
        routes = {
            r"/download/storage/v1/b/bucket/o/(.+)|/datasets/org/name/resolve/\w+/(.+)|/bucket/(.+)": self.contents,
            r"/bucket/?()": self.s3_listing,
            r"/storage/v1/b/bucket/o/?()": self.gs_listing,
            r"/storage/v1/b/bucket/o/(.+)": self.gs_facts,
            r"/api/datasets/org/name(?:/revision/\w+)?()": lambda _: self.send(
                {"id": "org/name", "sha": self.commit()}
            ),
            r"/api/datasets/org/name/tree/\w+/?(.*)": self.hub_listing,
            r"/api/datasets/org/name/paths-info/\w+()": self.hub_facts,
        }
        for pattern, answer in routes.items():
            if match := re.fullmatch(pattern, path):
                return answer(match[match.lastindex])
        return self.missing()

    do_HEAD = do_POST = do_GET

    def send(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):  # gcsfs asks in two ways at once, and drops the slower.
            self.wfile.write(body * (self.command != "HEAD"))

    def missing(self):
        self.send({"error": {"message": "Not found", "code": 404}}, 404, **{"X-Error-Code": "EntryNotFound"})

    def version(self, name):
        return hashlib.sha1(self.server.files[name]).hexdigest()

    def commit(self):
        return hashlib.sha1(repr(sorted(self.server.files.items())).encode()).hexdigest()

    def is_outdated(self, name):
        """Whether the request names a version that is gone, as in a bucket that keeps no old ones."""
        commit = re.search(r"/resolve/(\w{40})/", self.path)
        generation, tag = self.query.get("generation"), self.headers.get("If-Match")
        return (
            (commit and commit[1] != self.commit())
            or (generation and generation != self.gs_object(name)["generation"])
            or (tag and tag.strip('"') != self.version(name))
        )

    def contents(self, name):
        if (data := self.server.files.get(name)) is None or self.is_outdated(name):
            return self.missing()
        if self.command == "GET" and name in self.server.forbidden:
            return self.send({"error": {"message": "Forbidden", "code": 403}}, 403)
        headers = {"ETag": f'"{self.version(name)}"'}
        if part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(part[1]), min(int(part[2] or len(data)), len(data) - 1)
            headers["Content-Range"] = f"bytes {start}-{end}/{len(data)}"
            data = data[start : end + 1]
        self.server.fetched += [name] * (self.command == "GET")
        return self.send(data, 206 if part else 200, **headers)

    def under(self, prefix, flat):
        """The files and the folders."""
        names = sorted(name for name in self.server.files if name.startswith(prefix))
        deep = [] if flat else [name for name in names if "/" in name[len(prefix) :]]
        folders = sorted({name[: name.index("/", len(prefix)) + 1] for name in deep})
        return [name for name in names if name not in deep], folders

    def s3_listing(self, _):
        names, folders = self.under(self.query.get("prefix", ""), not self.query.get("delimiter"))
        entries = [
            f"<Contents><Key>{escape(name)}</Key><Size>{len(self.server.files[name])}</Size>"
            f'<ETag>"{self.version(name)}"</ETag><LastModified>{WHEN}</LastModified></Contents>'
            for name in names
        ] + [f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>" for name in folders]
        facts = f"<IsTruncated>false</IsTruncated><KeyCount>{len(entries)}</KeyCount>"
        self.send(f"<ListBucketResult>{facts}{''.join(entries)}</ListBucketResult>".encode())

    def gs_object(self, name):
        facts = {"size": str(len(self.server.files[name])), "generation": str(int(self.version(name)[:12], 16))}
        return {"kind": "storage#object", "bucket": "bucket", "name": name, "updated": WHEN, **facts}

    def gs_listing(self, _):
        names, folders = self.under(self.query.get("prefix", ""), not self.query.get("delimiter"))
        self.send({"kind": "storage#objects", "items": [*map(self.gs_object, names)], "prefixes": folders})

    def gs_facts(self, name):
        return self.send(self.gs_object(name)) if name in self.server.files else self.missing()

    def hub_entries(self):
        folders = {name[: cut.start()] for name in self.server.files for cut in re.finditer("/", name)}
        return [{"type": "directory", "path": name, "oid": "0" * 40} for name in sorted(folders)] + [
            {"type": "file", "path": name, "size": len(data), "oid": self.version(name)}
            for name, data in self.server.files.items()
        ]

    def hub_listing(self, folder):
        pattern = re.escape(folder and f"{folder}/") + (".+" if self.query["recursive"].lower() == "true" else "[^/]+")
        entries = [entry for entry in self.hub_entries() if re.fullmatch(pattern, entry["path"])]
        return self.send(entries) if entries else self.missing()

    def hub_facts(self, _):
        paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.send([entry for entry in self.hub_entries() if entry["path"] in paths])


@contextmanager
def serving(home):
    """The server has `files` to fill, and an `env` that points each client at it, and at nothing else."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        server.files, server.fetched, server.forbidden = {}, [], set()
        address = f"http://127.0.0.1:{server.server_port}"
        server.env = {
            **dict.fromkeys(["AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "HF_ENDPOINT"], address),
            **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "made-up"),
            **dict.fromkeys(["HOME", "HF_HOME"], str(home)),
            **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1"),
            "AWS_EC2_METADATA_DISABLED": "true",
            "FSSPEC_GS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # which would ask Google about the bucket
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()
