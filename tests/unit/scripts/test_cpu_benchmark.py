"""How scripts/cpu_benchmark.py takes turns with another clone. A stand-in for vLLM keeps it short."""

import re

import pytest

import rig
from rig.processes import run_python

SCRIPT = rig.CLONE / "scripts" / "cpu_benchmark.py"
STAND_IN = """
import time
from types import SimpleNamespace

SamplingParams = SimpleNamespace

class LLM:
    def __init__(self, model, quantization):
        self.llm_engine = self
        self.model_config = SimpleNamespace(get_vocab_size=lambda: 100)
        self.tokens_left = []

    def generate(self, prompt, params, use_tqdm):
        time.sleep(0.001)

    def add_request(self, name, prompt, params):
        self.tokens_left.append(params.max_tokens)

    def has_unfinished_requests(self):
        return bool(self.tokens_left)

    def step(self):
        time.sleep(0.001)
        outputs = self.tokens_left
        self.tokens_left = [count - 1 for count in outputs if count > 1]
        return outputs
"""


def test_each_clone_runs_its_own_code_in_turn(tmp_path):
    other = tmp_path.resolve() / "other"
    (other / "engine_ext").mkdir(parents=True)
    (other / "engine_ext" / "__init__.py").touch()
    (other / "engine_ext" / "plugin.py").touch()
    (tmp_path / "vllm.py").write_text(STAND_IN)
    result = run_python(SCRIPT, "--against", other, "--runs", "2", PYTHONPATH=str(tmp_path))
    assert re.findall("Timing the snug in (.*)", result.stderr) == 2 * [str(other), str(rig.CLONE)]
    runs, medians = result.stdout.split("The median of the runs\n")
    assert runs.count(" ratio ") == 6
    assert re.findall(r"^(\w+) +ratio", medians, re.MULTILINE) == ["prefill", "decode_8", "decode_1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--against", str(rig.TESTS)], "is not a clone of snug"),
        (["--runs", "3"], "--runs needs --llama-cpp or --against"),
        (["--llama-cpp", "--runs", "0"], "from 1 up"),
        (["--peer", '{"prefill": 1}'], "a number for each of"),
    ],
)
def test_wrong_argument_names_the_fix(arguments, message):
    result = run_python(SCRIPT, *arguments, check=False)
    assert result.returncode == 2
    assert message in result.stderr
