"""A server on loopback that refuses as the Hugging Face Hub does. Run as a script, it prints its port.

A repository is named for its refusal. The files of a gated one can be listed by anyone, and those of a private one not.
Any other is served from the working directory, in which hub/NAME/REVISION is a folder of files.
"""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "0" * 40
FILES = ["config.json", "model.safetensors", "model_index.json", "tokenizer.json", "tokenizer_config.json"]

# The status, X-Error-Code and X-Error-Message.
REFUSALS = {
    "gated": (401, "GatedRepo", "Access to model org/gated is restricted. Please log in."),
    "gated-not-granted": (403, "GatedRepo", "Access to model is restricted and you are not in the authorized list."),
    "gated-narrow-token": (403, None, "Please enable access to public gated repositories in your token settings."),
    "private": (401, None, "Invalid username or password."),
    "private-to-others": (404, "RepoNotFound", "Repository not found"),
    "expired-token": (401, None, "Invalid credentials in Authorization header"),
    "empty": (404, "EntryNotFound", "Entry not found"),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        match = re.match(r"(/api/models)?/org/([^/?]+)([^?]*)", self.path)
        is_api, name, rest = match.groups() if match else (False, "empty", "")
        if name not in REFUSALS:
            self.serve(name, is_api, rest)
            return
        status, code, message = REFUSALS[name]
        if is_api and name.startswith(("gated", "empty")):
            self.answer(200, {}, self.listing(name, rest))
        else:
            self.answer(status, {"X-Error-Code": code, "X-Error-Message": message}, {"error": message})

    do_HEAD = do_GET

    def serve(self, name, is_api, rest):
        kind, revision, file = [*rest.strip("/").split("/", 2), "", ""][:3]
        folders = {hashlib.sha1(path.name.encode()).hexdigest(): path for path in Path("hub", name).iterdir()}
        commit = next((key for key, path in folders.items() if (revision or "main") in (key, path.name)), None)
        if commit is None:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"}, {"error": "Invalid rev id"})
            return
        files = {path.name: path.read_bytes() for path in folders[commit].iterdir()}
        if file and file not in files:
            self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, {"error": "Entry not found"})
        elif not is_api:
            self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}, files[file])
        elif kind == "tree":
            self.answer(
                200, {}, [{"type": "file", "path": key, "size": len(files[key]), "oid": commit} for key in files]
            )
        else:
            self.answer(
                200, {}, {"id": f"org/{name}", "sha": commit, "siblings": [{"rfilename": key} for key in files]}
            )

    def listing(self, name, rest):
        if rest.startswith("/tree"):
            return [{"type": "file", "path": file, "size": 2, "oid": COMMIT} for file in FILES]
        return {"id": f"org/{name}", "sha": COMMIT, "siblings": [{"rfilename": file} for file in FILES]}

    def answer(self, status, headers, content):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Type": "application/json", "Content-Length": len(body)}).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    print(server.server_port, flush=True)
    server.serve_forever()
