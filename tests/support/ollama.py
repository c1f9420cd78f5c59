"""Ollama, on a server of the test's own that never pulls."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request

import pytest

from tests.support import oracles

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Ollama:
    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.program, self.home = oracles.file(oracles.OLLAMA), home
        self.env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": self.address}
        self.env |= {"OLLAMA_NO_CLOUD": "1"}

    def ask(self, route, **request):
        data = json.dumps(request | {"stream": False}).encode() if request else None
        with _DIRECT.open(f"http://{self.address}/api/{route}", data, timeout=600) as response:
            return json.load(response)

    def wait(self, server):
        while server.poll() is None:
            try:
                return self.ask("version")
            except OSError:
                time.sleep(0.1)
        return pytest.fail("Ollama did not start")

    def create(self, name, modelfile):
        (self.home / "Modelfile").write_text(modelfile)
        command = [self.program, "create", name]
        subprocess.run(command, cwd=self.home, env=self.env, check=True, capture_output=True)

    def convert(self, folder):
        """Return the GGUF that Ollama's own converter makes of a folder."""
        self.create("converted", f"FROM {folder}\n")
        store = self.home / ".ollama" / "models"
        manifest = json.loads(next(store.glob("manifests/*/*/converted/latest")).read_text())
        blob = store / "blobs" / manifest["layers"][0]["digest"].replace(":", "-")
        path = folder.with_name("ollama.gguf")
        path.write_bytes(blob.read_bytes())
        return path


@contextlib.contextmanager
def serving(home):
    ollama = Ollama(home)
    command = [ollama.program, "serve"]
    with subprocess.Popen(command, env=ollama.env, stderr=subprocess.DEVNULL) as server:
        try:
            ollama.wait(server)
            yield ollama
        finally:
            server.terminate()
