"""A real `vllm serve`, two pools behind a router, and a Ray cluster, on the loopback address."""

import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

import rig

PROGRAMS = Path(sys.executable).parent

_HOST = "127.0.0.1"
_START_SECONDS = 900
_PORTS = range(20_000, 32_000)  # These lie below the ports that the kernel deals out, of which an engine takes many.


@contextlib.contextmanager
def serve(folder, model, *flags, programs=PROGRAMS, **variables):
    """Yields a client of `vllm serve`. The server's output is in `folder / "server.log"`."""
    port = free_port()
    command = [programs / "vllm", "serve", model, "--host", _HOST, "--port", port, *flags]
    client = _client(port)
    with _running(command, folder / "server.log", lambda: _answers(client), **variables):
        yield client


@contextlib.contextmanager
def serve_pools(folder, model, *flags):
    """Yields a client of the router, and the addresses of the prefill pool and the decode pool."""
    port = free_port(5)
    command = [PROGRAMS / "snug", "pools", model, "--port", port, *flags]
    client = _client(port)
    log = folder / "pools.log"
    with _running(command, log, lambda: _answers(client)):
        prefill_url, decode_url = re.findall(r"pool is starting at (\S+)", log.read_text())
        yield client, prefill_url, decode_url


@contextlib.contextmanager
def route(folder, prefill, decode, *flags):
    """Yields a client of a router in front of two pools, which are given by their own clients."""
    port = free_port(2)
    metrics_port = str(int(port) + 1)
    command = [PROGRAMS / "vllm-router", "--vllm-pd-disaggregation", "--host", _HOST, "--port", port, *flags]
    command += ["--prometheus-host", _HOST, "--prometheus-port", metrics_port]
    command += ["--worker-startup-check-interval", "1"]
    command += ["--prefill", f"http://{_HOST}:{prefill.base_url.port}"]
    command += ["--decode", f"http://{_HOST}:{decode.base_url.port}"]
    client = _client(port)
    with _running(command, folder / "router.log", lambda: _answers(client)):
        yield client


@contextlib.contextmanager
def answering(command, port, health_path, log, **variables):
    """Yields a client of any server, once that path gives 200."""

    def is_healthy():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{_HOST}:{port}{health_path}").status_code == 200

    with _running(command, log, is_healthy, **variables):
        yield _client(port)


@contextlib.contextmanager
def ray_cluster(folder, devices):
    """Yields the address of a Ray cluster of one node, which claims that many GPUs."""
    # Without this file, Ray asks the clouds' metadata addresses where it is, even with its statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    port = free_port()
    log = folder / "ray.log"
    command = [PROGRAMS / "ray", "start", "--head", "--node-ip-address", _HOST, "--port", port, "--block"]
    command += ["--num-gpus", str(devices), "--include-dashboard=false", "--object-store-memory", str(100 << 20)]
    with _running(command, log, lambda: "Ray runtime started" in log.read_text(), HOME=str(folder)):
        yield f"{_HOST}:{port}"


def samples_of(url):
    """The Prometheus samples of the server that `url` is on."""
    metrics_url = httpx.URL(str(url)).join("/metrics")
    families = text_string_to_metric_families(httpx.get(metrics_url).text)
    return [sample for family in families for sample in family.samples]


def free_port(count=1):
    """The first of `count` free ports in a row, as a string."""
    while True:
        first = random.SystemRandom().choice(_PORTS)
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                socket.create_server((_HOST, port)).close()
            return str(first)


def _client(port):
    return openai.OpenAI(base_url=f"http://{_HOST}:{port}/v1", api_key="none", max_retries=0)


def _answers(client):
    try:
        return bool(client.models.list().data)
    except openai.APIError:
        return False


@contextlib.contextmanager
def _running(command, log, is_ready, **variables):
    """Starts a server and waits until it is ready. On the way out, it kills the server with all its children."""
    environment = os.environ | variables | {"PYTHONPATH": str(rig.TESTS), "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        server = subprocess.Popen(
            command, stdout=output, stderr=output, cwd=log.parent, env=environment, start_new_session=True
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not is_ready():
            assert server.poll() is None, log.read_text()[-8000:]
            assert time.monotonic() < deadline, log.read_text()[-8000:]
            time.sleep(1)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
