"""vLLM's GPU worker on snug's Triton kernels, with graphs and the guard. Without a GPU: SNUG_TEST_DEVICE=pretend."""

import weakref
from dataclasses import replace

import pytest
import torch
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.platforms import current_platform

from attention_backends.selection import require_honoured
from engine_ext.cli.configs import read_config
from quant_methods.offline.calibration.job import Calibrator
from quant_methods.offline.checkpoint.shards import Shards
from quant_methods.offline.checkpoint.weights import Weights
from quant_methods.options import Options

from rig.engines import TINY, fits_of, rounding_of, score, slow, start
from rig.models.checkpoints import Reference, add_mtp_layer, random_tokens, save_tiny, skew_keys
from rig.models.int4_cache import assert_rounds_as_documented
from rig.tolerances import assert_agrees, distance

pytestmark = pytest.mark.skipif(not current_platform.is_cuda(), reason="needs a GPU, or a pretend one")

OURS = {"expert_kernels": "snug", "attention_kernels": "snug"}
LIMITS = TINY | {"max_num_seqs": 2, "max_num_batched_tokens": 80, "max_model_len": 160}
UNIT_SCALES = (1.0, 1.0)


def test_gqa_and_experts_agree_with_transformers_and_use_the_cache_scales(tiny, log):
    scales = (0.004, 0.002)  # So small that the largest keys and values saturate.

    def add_scales(tensors):
        for layer in range(2):
            for name, scale in zip("kv", scales, strict=True):
                tensors[f"model.layers.{layer}.self_attn.{name}_proj.{name}_scale"] = torch.tensor(scale)

    with start(tiny("qwen", edit=add_scales), OURS | {"calibration": "off"}, LIMITS) as llm:
        tokens, logprobs = score(llm, random_tokens(0, 120), 8)
    error = assert_agrees(tiny("qwen"), tokens, logprobs, 32, scales)
    assert error < distance(logprobs, Reference(tiny("qwen"), torch.float32, 32).logprobs(tokens, UNIT_SCALES)) / 3
    (message,) = log.messages
    assert all(part in message for part in ("on snug's Triton kernel", "on SnugGqaBackend", "guard:   recompute"))


@pytest.mark.parametrize("kernels", ["snug", *slow("stock")])
def test_calibration_works_around_either_attention_kernel(tmp_path, kernels):
    model, rows = (
        save_tiny(tmp_path / "model", "biased", edit=skew_keys),
        [random_tokens(seed, 64) for seed in range(8)],
    )
    Calibrator(Weights(Shards(model), read_config(model)), 512).run(rows, model).write(file := tmp_path / "file")
    with start(model, OURS | {"attention_kernels": kernels, "calibration": str(file)}, LIMITS) as llm:
        tokens, logprobs = score(llm, random_tokens(9, 60), 3)
    reference = Reference(model, torch.float32, 32)
    exact = reference.logprobs(tokens)
    assert distance(logprobs, exact) < 0.5 * distance(reference.logprobs(tokens, UNIT_SCALES), exact)


@pytest.mark.slow
def test_window_and_soft_cap_agree_with_transformers(tiny):
    with start(tiny("hybrid"), {"attention_kernels": "snug"}, LIMITS) as llm:
        assert_agrees(tiny("hybrid"), *score(llm, random_tokens(0, 100), 4), scales=rounding_of(llm))
        with pytest.raises(ValueError, match="no layer of this model lets vLLM choose"):
            require_honoured(Options(attention_kernels="snug"), torch.nn.Identity())


def test_mla_agrees_with_transformers_under_speculation(tiny, log):
    speculation = {"method": "mtp", "num_speculative_tokens": 2}
    with start(tiny("mla", edit=add_mtp_layer), OURS, LIMITS, speculative_config=speculation) as llm:
        tokens, logprobs = score(llm, random_tokens(0, 12), 12)
    assert_agrees(tiny("mla"), tokens, logprobs, 32, UNIT_SCALES, fresh=12)
    (message,) = log.messages
    assert "on SnugMlaBackend" in message


@pytest.mark.parametrize("family", ["qwen", *slow("mla")])
def test_4_bit_cache_rounds_as_documented_under_graphs(tiny, log, family):
    arguments = {"kv_cache_dtype": "snug_int4", "block_size": None, "dtype": "float16"}
    with start(tiny(family), {"experts": "keep"}, LIMITS, **arguments) as llm:
        assert_rounds_as_documented(tiny(family), *score(llm, random_tokens(0, 140), 4), fits_of(llm)[0], torch.float16)
    (message,) = log.messages
    assert "on Int4" in message


@register_model_loader("into_the_gpu")
class LoaderIntoTheGpu(DefaultModelLoader):
    """Reads each tensor whole into the GPU, as the instanttensor and fastsafetensors loaders do."""

    most_held = 0  # Of the experts' tensors, at one time.

    def __init__(self, load_config):
        super().__init__(replace(load_config, load_format="safetensors"))

    def get_all_weights(self, model_config, model):
        held = []
        for name, tensor in super().get_all_weights(model_config, model):
            tensor = tensor.cuda()
            if ".experts." in name:
                held = [*(earlier for earlier in held if earlier() is not None), weakref.ref(tensor)]
                LoaderIntoTheGpu.most_held = max(self.most_held, len(held))
            yield name, tensor


def test_vllms_own_int4_kernel_serves_experts_that_were_sharded_as_they_arrived(tiny, log):
    with start(tiny("qwen"), OURS | {"expert_kernels": "stock"}, LIMITS, load_format="into_the_gpu") as llm:
        assert_agrees(tiny("qwen"), *score(llm, random_tokens(0, 120), 3), 32, rounding_of(llm))
    assert "snug's Triton kernel" not in log.text
    assert LoaderIntoTheGpu.most_held <= 3  # A layer has 12. The loops that pass a tensor on may hold the last two.
