"""The README's command, from an installation that knows nothing of this checkout."""

import subprocess
import sys

import pytest

import rig
from rig.models.checkpoints import GRANITE
from rig.servers import serve

ROOT = rig.CLONE


@pytest.mark.slow
def test_installation_from_git_serves_granite(tmp_path):
    """It installs the last commit. Every other test runs against the wheel that tox built."""
    uv, environment = [sys.executable, "-m", "uv"], tmp_path / "venv"
    subprocess.run([*uv, "venv", "--python", sys.executable, environment], check=True)
    subprocess.run([*uv, "pip", "install", "--python", environment, f"git+{ROOT.as_uri()}"], check=True)
    with serve(tmp_path, GRANITE, "--quantization", "snug", programs=environment / "bin") as client:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(model=GRANITE, messages=question, temperature=0, max_tokens=12)
    assert "Paris" in reply.choices[0].message.content
