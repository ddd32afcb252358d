"""A server on loopback that serves the folders OWNER/NAME of a directory as the Hugging Face Hub serves data sets."""

import hashlib
import json
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlsplit(self.path)
        name, action, rest = re.match(
            r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([^/]+)/[^/]+/?(.*))?", unquote(address.path)
        ).groups("")
        root = Path(sys.argv[1], name)
        if not (root / rest).exists():
            self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound" if root.exists() else "RepoNotFound"})
        elif action == "resolve":
            content = (root / rest).read_bytes()
            self.answer(200, content, {"ETag": hashlib.sha1(content).hexdigest()})
        elif action == "tree":
            self.list((root / rest).glob("**/*" if "recursive=true" in address.query.lower() else "*"), root)
        elif action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self.list([root / each for each in asked if (root / each).exists()], root)
        else:
            self.answer(200, json.dumps({"id": name, "sha": COMMIT}).encode())

    do_HEAD = do_POST = do_GET

    def list(self, paths, root):
        entries = [
            {"type": "file" if path.is_file() else "directory", "path": str(path.relative_to(root))}
            | {"size": path.stat().st_size, "oid": COMMIT}
            for path in paths
        ]
        self.answer(200, json.dumps(entries).encode())

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": COMMIT, "Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    print(server.server_port, flush=True)
    server.serve_forever()
