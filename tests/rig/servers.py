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

START_SECONDS = 900
PROGRAMS = Path(sys.executable).parent
POOLS_SCRIPT = rig.CLONE / "scripts" / "serve_pools.py"


@contextlib.contextmanager
def serve(folder, model, *flags, programs=PROGRAMS, **variables):
    """Yields a client. The server's output is in `folder / "server.log"`."""
    port = free_port()
    command = [programs / "vllm", "serve", model, "--host", "127.0.0.1", "--port", port, *flags]
    client = _client(port)
    with _running(command, folder / "server.log", lambda: _answers(client), **variables):
        yield client


@contextlib.contextmanager
def serve_pools(folder, model, *flags):
    """Yields a client of the router, and the addresses of the prefill pool and the decode pool."""
    client, log = _client(port := free_port(5)), folder / "pools.log"
    with _running([sys.executable, POOLS_SCRIPT, model, "--port", port, *flags], log, lambda: _answers(client)):
        yield client, *re.findall(r"pool is starting at (\S+)", log.read_text())


@contextlib.contextmanager
def route(folder, prefill, decode, *flags):
    """Yields a client of a router in front of two pools, which are given by their own clients."""
    port = free_port(2)
    command = [PROGRAMS / "vllm-router", "--vllm-pd-disaggregation", "--host", "127.0.0.1", "--port", port, *flags]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(int(port) + 1)]
    command += ["--worker-startup-check-interval", "1"]
    for flag, pool in (("--prefill", prefill), ("--decode", decode)):
        command += [flag, f"http://127.0.0.1:{pool.base_url.port}"]
    client = _client(port)
    with _running(command, folder / "router.log", lambda: _answers(client)):
        yield client


def samples_of(url):
    """Of the server that `url` is on."""
    families = text_string_to_metric_families(httpx.get(httpx.URL(str(url)).join("/metrics")).text)
    return [sample for family in families for sample in family.samples]


def _client(port):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)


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


def free_port(count=1):
    """The first of a run. It lies below the ports that the kernel deals out, of which an engine takes many."""
    while True:
        first = random.SystemRandom().randrange(20_000, 32_000)
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return str(first)


@contextlib.contextmanager
def _running(command, log, is_ready, **variables):
    environment = os.environ | variables | {"PYTHONPATH": str(rig.TESTS), "PYTHONUNBUFFERED": "1"}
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
    except openai.APIError:
        return False
