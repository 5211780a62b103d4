"""A real `vllm serve`, and a Ray cluster, on the loopback address."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai

START_SECONDS = 900
PROGRAMS = Path(sys.executable).parent


@contextlib.contextmanager
def serve(folder, model, *flags, programs=PROGRAMS):
    """Yields a client. The server's output is in `folder / "server.log"`."""
    port = free_port()
    command = [programs / "vllm", "serve", model, "--host", "127.0.0.1", "--port", port, *flags]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with _running(command, folder / "server.log", lambda: _answers(client)):
        yield client


@contextlib.contextmanager
def ray_cluster(folder, devices):
    """Yields its address."""
    # Without this file, Ray asks the clouds' metadata addresses where it is, even with its statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    port, log = free_port(), folder / "ray.log"
    command = [PROGRAMS / "ray", "start", "--head", "--node-ip-address", "127.0.0.1", "--port", port, "--block"]
    command += ["--num-gpus", str(devices), "--include-dashboard=false", "--object-store-memory", str(100 << 20)]
    with _running(command, log, lambda: "Ray runtime started" in log.read_text(), HOME=str(folder)):
        yield f"127.0.0.1:{port}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@contextlib.contextmanager
def _running(command, log, is_ready, **variables):
    environment = os.environ | variables | {"PYTHONPATH": str(Path(__file__).parent), "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        server = subprocess.Popen(
            command, stdout=output, stderr=output, cwd=log.parent, env=environment, start_new_session=True
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not is_ready():
            assert server.poll() is None, log.read_text()[-8000:]
            assert time.monotonic() < deadline, log.read_text()[-8000:]
            time.sleep(1)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _answers(client):
    try:
        return bool(client.models.list().data)
    except openai.APIConnectionError:
        return False
