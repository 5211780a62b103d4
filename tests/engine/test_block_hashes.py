"""A block is never a hit for a request that would have computed other bytes."""

import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from vllm import TokensPrompt
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest

from engine_ext.loading.fit import choice

import rig
from rig.engines import Traffic, greedy, on_the_cpu, start
from rig.models.adapters import rewrite, save_adapter
from rig.models.checkpoints import random_tokens

pytestmark = on_the_cpu

PROMPT = random_tokens(0, 70)
STORED = rig.STORED / "version_1" / "gqa"
# snug does not know this connector, so it must take it for one whose store outlives the engine.
STORE = {
    "kv_connector": "HostOffloadConnector",
    "kv_connector_module_path": "rig.offloading",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"num_cpu_blocks": 32},
}


def hashes_of(checkpoint, options=None):
    """Two block hashes: one of a prompt's block, and one of a block that fills only during decode."""
    with start(str(checkpoint), options, kv_transfer_config=KVTransferConfig(**STORE)) as llm:
        traffic = Traffic(llm)
        requests = [
            traffic.add("long", PROMPT, greedy(1)),
            traffic.add("short", PROMPT[:15], greedy(3, logit_bias={7: 100})),
        ]
        traffic.finish()
        assert [request.cache_salt for request in requests] == [None, None]  # KV events show it to routers.
        return [request.block_hashes[0] for request in requests]


def test_store_keeps_apart_the_blocks_of_each_calibration_and_each_rounding(tmp_path):
    source = STORED / "source"
    calibration = {"calibration": str(STORED / "calibration.safetensors")}
    plain = hashes_of(source)
    assert hashes_of(shutil.copytree(source, tmp_path / "replica")) == plain
    others = [
        hashes_of(source, calibration),
        hashes_of(source, {"experts": "keep"}),
        hashes_of(STORED / "compressed", {"calibration": "off"}),
    ]
    assert len(set(plain).union(*others)) == 8


def test_store_keeps_apart_the_blocks_of_each_fit(tiny, monkeypatch):
    """Contexts of two lengths give two fits, which is what two nodes may do."""
    monkeypatch.setattr(choice, "_CONNECTORS_THAT_TELL_FITS_APART", (STORE["kv_connector"],))

    def first_hash(options, **arguments):
        with start(tiny(), options, kv_transfer_config=KVTransferConfig(**STORE), **arguments) as llm:
            traffic = Traffic(llm)
            request = traffic.add("long", PROMPT, greedy(1))
            traffic.finish()
            return request.block_hashes[0]

    assert len({first_hash(None), first_hash(None, max_model_len=300), first_hash({"calibration": "off"})}) == 3


def test_store_that_goes_by_tokens_alone_is_refused_with_a_calibration():
    def configure(**options):
        transfer = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")
        arguments = {"quantization": "snug", "kv_transfer_config": transfer, "additional_config": {"snug": options}}
        return EngineArgs(str(STORED / "compressed"), skip_tokenizer_init=True, **arguments).create_engine_config()

    with pytest.raises(ValueError, match="ExampleConnector finds blocks by their tokens alone"):
        configure()
    assert configure(calibration="off").kv_transfer_config.kv_connector == "ExampleConnector"


class Answer(NamedTuple):
    num_cached_tokens: int
    logprob: torch.Tensor


def ask(llm, adapter, **salt):
    prompt = TokensPrompt(prompt_token_ids=PROMPT, **salt)
    (result,) = llm.generate(prompt, greedy(4), lora_request=adapter, use_tqdm=False)
    return Answer(result.num_cached_tokens, torch.tensor(result.outputs[0].cumulative_logprob))


class TestAdapterRewrittenInItsFolder:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tiny):
        with start(tiny("qwen"), enable_lora=True, max_lora_rank=8, max_loras=1, enforce_eager=True) as llm:
            yield llm

    @pytest.fixture
    def path(self, llm, tiny, tmp_path):
        for adapter_id in (1, 2):
            llm.llm_engine.remove_lora(adapter_id)
        llm.llm_engine._lora_adapters.clear()  # vLLM would keep the id of one that the workers have evicted.
        return save_adapter(tmp_path, tiny("qwen"))[0]

    @pytest.mark.parametrize("way", ["in_place", "in_place_by_a_request", "new_id", "removed", "evicted"])
    def test_misses_once_loaded_again(self, llm, path, way):
        adapter = LoRARequest("adapter", 1, path)
        assert [ask(llm, adapter).num_cached_tokens for _ in range(2)] == [0, 64]
        rewrite(path)
        ask(llm, adapter)  # The workers still hold the old weights, so these blocks are the old adapter's too.
        if way == "in_place":
            llm.llm_engine.add_lora(LoRARequest("adapter", 1, path, load_inplace=True))
        elif way == "in_place_by_a_request":
            adapter = LoRARequest("adapter", 1, path, load_inplace=True)
        elif way == "new_id":
            adapter = LoRARequest("adapter", 2, path)
        elif way == "removed":
            llm.llm_engine.remove_lora(1)
        else:
            ask(llm, LoRARequest("other", 2, path))
        answer = ask(llm, adapter)
        assert answer.num_cached_tokens == 0
        assert answer.logprob == ask(llm, adapter, cache_salt="fresh").logprob
        assert ask(llm, adapter).num_cached_tokens == (0 if way == "evicted" else 64)

    def test_hits_if_it_is_loaded_again_unchanged_or_its_folder_is_gone(self, llm, path):
        adapter = LoRARequest("adapter", 1, path)
        ask(llm, adapter)
        Path(path, "adapter_config.json").touch()
        llm.llm_engine.add_lora(LoRARequest("adapter", 1, path, load_inplace=True))
        shutil.rmtree(path)
        assert ask(llm, adapter).num_cached_tokens == 64
