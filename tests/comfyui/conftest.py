"""A real ComfyUI on loopback, from the checkout that COMFYUI_PATH names."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import ROOT

from comfy_int8.checkpoint import Recipe, convert, open_checkpoint


@pytest.fixture(scope="session")
def comfyui():
    """The checkout, and the Python that has its requirements."""
    if not os.environ.get("COMFYUI_PATH"):
        pytest.skip("set COMFYUI_PATH to a ComfyUI checkout, and COMFYUI_PYTHON to its Python")
    return Path(os.environ["COMFYUI_PATH"]), os.environ.get("COMFYUI_PYTHON", sys.executable)


class Server:
    def __init__(self, base, port, pid):
        self.base, self.pid, self.url = base, pid, f"http://127.0.0.1:{port}"

    def log(self):
        return (self.base / "log.txt").read_text()

    def call(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(self.url + path, data, timeout=60) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from error

    def wait_for(self, condition):
        deadline = time.monotonic() + 180
        while not (result := condition()):
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.05)
        return result

    def submit(self, workflow):
        return self.call("/prompt", {"prompt": workflow})["prompt_id"]

    def result(self, job):
        return self.wait_for(lambda: self.call(f"/history/{job}").get(job))

    def run(self, workflow):
        """The outputs of a workflow that must succeed."""
        result = self.result(self.submit(workflow))
        assert result["status"]["status_str"] == "success", result["status"]["messages"][-1]
        return result["outputs"]


@pytest.fixture(scope="session")
def start_server(comfyui, tiny_breeze, tiny_sam3d, tiny_same_s, tmp_path_factory):
    @contextmanager
    def start(native=True, **environment):
        base = tmp_path_factory.mktemp("comfyui")
        ignored = [".*", "build", "tests", "__pycache__", "demo-output", *["*.so"] * (not native)]
        shutil.copytree(
            ROOT, base / "custom_nodes/any name.v2", ignore=shutil.ignore_patterns(*ignored)
        )
        shutil.copytree(tiny_breeze, base / "models/breezetts2/tiny")
        shutil.copytree(tiny_breeze, base / "elsewhere/voices/extra")
        for source, name in (
            (tiny_sam3d, "sam3dobjects/slat_decoder_gs"),
            (tiny_same_s, "vae/same-s"),
        ):
            convert(
                open_checkpoint(source), base / f"models/{name}-int8-convrot.safetensors", Recipe()
            )
        (base / "paths.yaml").write_text(
            f"other:\n  base_path: {base}/elsewhere\n  breezetts2: voices\n"
        )
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [comfyui[1], "main.py", "--cpu", "--listen", "127.0.0.1", "--port", str(port)]
        command += ["--base-directory", base, "--extra-model-paths-config", base / "paths.yaml"]
        command += ["--database-url", f"sqlite:///{base}/comfy.db", "--disable-api-nodes"]
        with (base / "log.txt").open("w") as log:
            process = subprocess.Popen(
                command, cwd=comfyui[0], env=os.environ | environment, stdout=log, stderr=log
            )
        try:
            server = Server(base, port, process.pid)
            server.wait_for(lambda: "To see the GUI" in server.log() or process.poll() is not None)
            assert process.poll() is None, server.log()
            yield server
        finally:
            process.kill()
            process.wait()

    return start


@pytest.fixture(scope="session")
def server(start_server):
    with start_server() as running:
        yield running
