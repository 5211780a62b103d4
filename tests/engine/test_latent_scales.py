"""MLA's cache scale goes into the weights. These run on the CPU, and on a GPU or a pretend one."""

import json
import shutil

import pytest
import torch
from vllm import TokensPrompt
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.attention import MLAAttention
from vllm.platforms import current_platform

from quant_methods.offline.calibration.file import Calibration, LayerCalibration
from quant_methods.offline.checkpoint.fingerprint import fingerprint

from rig.engines import TINY, chosen_logprobs, greedy, on_the_cpu, score, slow, start
from rig.models.adapters import save_adapter
from rig.models.checkpoints import Reference, add_mtp_layer, random_tokens
from rig.tolerances import assert_agrees, distance

KEEP = {"experts": "keep"}
UNFITTED = KEEP | {"calibration": "off"}  # A fit would lift the latent whatever scale the checkpoint has.
LIMITS = TINY | {"max_num_seqs": 2, "max_model_len": 160, "enforce_eager": True}
UNIT_SCALES = (1.0, 1.0)
SHRUNK_BY = 512
PROMPT = random_tokens(0, 40)
on_cuda = pytest.mark.skipif(not current_platform.is_cuda(), reason="needs vLLM's GPU runner")


def shrink_latents(tensors):
    """The same model, but many of its latents are subnormal in FP8. The keys' rotary part is as large as before."""
    for name in tensors:
        if "kv_a_layernorm" in name:
            tensors[name] /= SHRUNK_BY
        if "kv_b_proj" in name:
            tensors[name] *= SHRUNK_BY


def store_scales(tensors):
    shrink_latents(tensors)
    for name in list(tensors):
        if name.endswith("kv_b_proj.weight"):
            tensors[name.replace("kv_b_proj.weight", "k_scale")] = torch.tensor(1 / SHRUNK_BY)


def store_scales_with_a_drafter(tensors):
    """The scales go under ModelOpt's name for them."""
    add_mtp_layer(tensors)
    for name in list(tensors):
        if name.endswith("kv_b_proj.weight"):
            tensors[name.replace("kv_b_proj.weight", "k_proj.k_scale")] = torch.tensor(0.004)


def scales_that_backends_see(llm):
    """Each MLA layer's, the drafter's included, as a tensor and as a float."""
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    layers = [layer for layer in layers if isinstance(layer, MLAAttention)]
    return [(float(layer._k_scale), layer._k_scale_float) for layer in layers]


def assert_has_the_error_of_unshrunk_latents(llm, checkpoint, new_tokens=20, **arguments):
    fresh = len(PROMPT) if current_platform.is_cuda() else 0
    assert_agrees(checkpoint, *score(llm, PROMPT, new_tokens), scales=UNIT_SCALES, fresh=fresh, **arguments)
    assert set(scales_that_backends_see(llm)) == {UNIT_SCALES}


@on_the_cpu
@pytest.mark.parametrize("mode", ["layerwise", *slow("direct")])
def test_stored_scale_lifts_the_latent_alone_and_outlasts_a_reload(tiny, monkeypatch, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    with start(tiny("mla", edit=store_scales), UNFITTED, LIMITS) as llm:
        assert_has_the_error_of_unshrunk_latents(llm, tiny("mla"))
        _, before = score(llm, PROMPT, 20)
        llm.collective_rpc("reload_weights")
        llm.reset_prefix_cache()
        assert torch.equal(score(llm, PROMPT, 20)[1], before)
        assert set(scales_that_backends_see(llm)) == {UNIT_SCALES}


@on_the_cpu
def test_fit_gives_small_latents_the_very_logprobs_of_ordinary_ones(tiny):
    """The first model's latents are near 1, and the second's near 0.002."""
    found = []
    for checkpoint in (tiny("mla"), tiny("mla", edit=shrink_latents)):
        with start(checkpoint, KEEP, LIMITS) as llm:
            found.append(score(llm, PROMPT, 20)[1])
    assert torch.equal(*found)


@on_the_cpu
def test_calibrations_scale_lifts_the_latent_alone(tiny, tmp_path):
    checkpoint = tiny("mla", edit=shrink_latents)
    scale = 1 / SHRUNK_BY
    layers = {layer: LayerCalibration(torch.tensor([1.0, scale, scale])) for layer in range(2)}
    Calibration("tiny", fingerprint([f"{checkpoint}/model.safetensors"]), layers).write(tmp_path / "file")
    with start(checkpoint, KEEP | {"calibration": str(tmp_path / "file")}, LIMITS) as llm:
        assert_has_the_error_of_unshrunk_latents(llm, tiny("mla"))


@on_the_cpu
@pytest.mark.slow
def test_fp16_model_takes_the_factor(tiny):
    with start(tiny("mla", dtype=torch.float16, edit=store_scales), KEEP, LIMITS) as llm:
        tokens, logprobs = score(llm, PROMPT, 20)
    shrunk = Reference(tiny("mla", dtype=torch.float16, edit=shrink_latents), torch.float32)
    exact = shrunk.logprobs(tokens)
    assert distance(logprobs, exact) < distance(shrunk.logprobs(tokens, UNIT_SCALES), exact) / 2


@on_the_cpu
@pytest.mark.parametrize("quantization", ["fp8_tensors", *slow("compressed_fp8")])
def test_fp8_projection_takes_the_factor_in_its_scales(published, quantization):
    model = published(family="mla", quantization=quantization, scaled=True)
    with start(model.path, KEEP, LIMITS) as llm:
        assert_has_the_error_of_unshrunk_latents(llm, model.twin)


@on_the_cpu
@pytest.mark.slow
def test_lora_on_kv_b_proj_reads_the_lifted_latent(tiny, tmp_path):
    adapter, _, merged = save_adapter(tmp_path, tiny("mla", edit=shrink_latents), ["kv_b_proj"], 0.2 * SHRUNK_BY)
    with start(tiny("mla", edit=store_scales), None, LIMITS, enable_lora=True, max_lora_rank=8) as llm:
        prompt = TokensPrompt(prompt_token_ids=PROMPT)
        request = LoRARequest("adapter", 1, adapter)
        (result,) = llm.generate(prompt, greedy(1, prompt_logprobs=0), lora_request=request, use_tqdm=False)
    logprobs = chosen_logprobs(PROMPT[1:], result.prompt_logprobs[1:])
    near = distance(logprobs, Reference(merged, torch.float32).logprobs(PROMPT))
    far = distance(logprobs, Reference(tmp_path / "base", torch.float32).logprobs(PROMPT))
    print(f"{near:.4f} from its own model, and {far:.4f} from the other")
    assert near < far / 3


@on_cuda
def test_drafter_and_a_checkpoint_on_its_own_method_see_no_scale(tiny, tmp_path):
    checkpoint = tmp_path / "model"
    shutil.copytree(tiny("mla", edit=store_scales_with_a_drafter, num_hidden_layers=1), checkpoint)
    config = json.loads((checkpoint / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "modelopt",
        "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["*"]},
    }
    (checkpoint / "config.json").write_text(json.dumps(config))
    speculation = {"method": "mtp", "num_speculative_tokens": 1}
    with start(str(checkpoint), None, LIMITS, speculative_config=speculation) as llm:
        assert llm.llm_engine.vllm_config.model_config.quantization == "modelopt"
        assert scales_that_backends_see(llm) == [UNIT_SCALES] * 2
        assert_has_the_error_of_unshrunk_latents(llm, tiny("mla", num_hidden_layers=1), new_tokens=4)
