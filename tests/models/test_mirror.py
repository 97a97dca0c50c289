import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

FILES = {"config.json": b"{}", "vocab.txt": b"[UNK]\n", "tf_model.h5": b"unwanted"}


class Mirror(BaseHTTPRequestHandler):
    """It has a model's description and files, but no listing of its commit."""

    def do_GET(self):
        described = {"id": "some/model", "sha": "a" * 40, "siblings": [{"rfilename": name} for name in FILES]}
        name = self.path.rpartition("/")[2]
        body = FILES.get(name) if "/resolve/" in self.path else None
        if self.path.partition("?")[0].removesuffix("/revision/main") == "/api/models/some/model":
            body = json.dumps(described).encode()
        self.send_response(200 if body else 404)
        tag = hashlib.sha1(name.encode()).hexdigest()
        for header in {"Content-Length": len(body or ""), "ETag": tag, "X-Repo-Commit": "b" * 40}.items():
            self.send_header(*header)
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def test_a_mirror_that_lists_no_commit_still_supplies_a_model(processes, tmp_path):
    code = "from mlm_pretrain.common import hub; print(hub.locate('some/model', ['config.json', '*.txt']), end='')"
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        folder = tmp_path / processes.run(sys.executable, "-c", code, env=env).out
        server.shutdown()
    assert processes.run(sys.executable, "-c", code, env=env | {"HF_HUB_OFFLINE": "1"}).out == str(folder)
    found = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert found == {
        "config.json": b"{}",
        "vocab.txt": b"[UNK]\n",
    }
