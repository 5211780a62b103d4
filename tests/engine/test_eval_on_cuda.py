"""`snug eval` does not report that a setting costs nothing where the engine would not apply it."""

import pytest

from rig.models.checkpoints import save_tiny
from rig.models.families import save_family, save_in_fp8
from rig.processes import run_python
from rig.stub.stub_gpus import build_driver

PREDICT = """
import sys
from vllm.model_executor.models import registry
from engine_ext.cli.eval.inputs import Inputs
from engine_ext.cli.eval.session import predict
from engine_ext.cli.eval.settings import Setting
registry._run_in_subprocess = lambda function: function()
for setting in (Setting(sys.argv[1], rounds_cache=True), Setting(sys.argv[2], experts="auto")):
    print("FOUND", predict("", setting, ["--skip-tokenizer-init"], Inputs([[1, 2, 3]]), None).reason)
"""


@pytest.mark.slow
def test_setting_that_would_not_apply_is_skipped_with_its_reason(tmp_path):
    mla = save_tiny(tmp_path / "mla", "mla")
    own_method = save_in_fp8(save_family(tmp_path / "bf16", "deepseek_v4"), tmp_path / "fp8")
    printed = run_python("-c", PREDICT, mla, own_method, **build_driver(tmp_path, "sm_80")).stdout
    cache, experts = (line for line in printed.splitlines() if line.startswith("FOUND"))
    assert "the cache is not FP8 here, because" in cache
    assert "A100" in cache
    assert "its own method, deepseek_v4_fp8, whose experts snug does not round" in experts
