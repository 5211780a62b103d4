import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry

from rig.models.checkpoints import tiny_config


@pytest.fixture(autouse=True)
def inspect_models_in_this_process(monkeypatch):
    """vLLM would otherwise start a process, and import itself again, for each architecture that it has not seen."""
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())


@pytest.fixture
def configure(tmp_path):
    def configure(options=None, model=None, **arguments):
        model = model or tiny_config("moe")
        model.save_pretrained(tmp_path)
        additional = {} if options is None else {"snug": options}
        arguments = {"quantization": "snug", "skip_tokenizer_init": True, "additional_config": additional, **arguments}
        return EngineArgs(str(tmp_path), **arguments).create_engine_config()

    return configure
