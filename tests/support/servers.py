"""A real `vllm serve` on the loopback address."""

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
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [programs / "vllm", "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    client, log = (
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0),
        folder / "server.log",
    )
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, *flags], stdout=output, stderr=output, cwd=folder, env=environment, start_new_session=True
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _answers(client):
            assert server.poll() is None, log.read_text()[-8000:]
            assert time.monotonic() < deadline, log.read_text()[-8000:]
            time.sleep(1)
        yield client
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _answers(client):
    try:
        return bool(client.models.list().data)
    except openai.APIConnectionError:
        return False
