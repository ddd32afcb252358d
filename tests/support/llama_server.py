"""A real llama.cpp server for one GGUF file, on a free port of this machine."""

import json
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from processes import wait_until
from ranks import free_port

needs_llama_cpp = pytest.mark.skipif(shutil.which("llama-server") is None, reason="llama.cpp is not on the PATH")


@contextmanager
def served(file):
    """Yields a function that posts JSON to a path of the server."""
    port = free_port()

    def post(path, **values):
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(values).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)

    def is_ready():
        assert server.poll() is None, Path("llama.log").read_text(errors="replace")
        try:
            return bool(post("/tokenize", content="a"))
        except OSError:
            return False

    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    words = ["llama-server", "-m", file, "--port", str(port), "-c", "512", "-t", "1", "-np", "1", "--jinja", *exact]
    with Path("llama.log").open("w") as log, subprocess.Popen(words, stdout=log, stderr=log) as server:
        try:
            wait_until(is_ready)
            yield post
        finally:
            server.kill()
