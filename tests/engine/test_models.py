"""The models that snug is for, tiny, in the formats in which they are published."""

import shutil
from functools import partial

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from engine_ext.cli.drill.faults import FAULTS

from rig.engines import greedy, on_the_cpu, rounding_of, score, slow, start
from rig.faults import flip_a_bit_in
from rig.models.checkpoints import Fp8Cache, Reference, random_tokens
from rig.models.published import FP8, MODELS, assert_two_turns_agree
from rig.models.texts import MEDIA_TOKEN
from rig.outcomes import assert_caught
from rig.tolerances import assert_agrees, distance

pytestmark = on_the_cpu  # On a GPU, vLLM's kernels round activations to FP8 too, which the references do not.
TEXT = {"language_model_only": True}


@pytest.mark.parametrize("name", ["Qwen3-MoE", *slow("Mixtral")])
def test_published_cache_scales_apply_without_a_fit(published, name):
    model = published(**MODELS[name], scaled=True)
    with start(model.path, {"calibration": "off"}) as llm:
        tokens, logprobs = assert_two_turns_agree(llm, model, model.group_size)
    reference = Reference(model.twin, torch.float32, model.group_size)
    ours, unscaled = (distance(logprobs, reference.logprobs(tokens, scales)) for scales in (model.cache_scales, (1, 1)))
    assert ours < unscaled / 2  # Had the scales been dropped, the two would change places.


def test_kimi_serves_an_image_beside_text(published, log):
    model = published(**MODELS["Kimi K2.5"], scaled=True)
    with start(model.path, skip_tokenizer_init=False) as llm:
        log.clear()
        assert_agrees(model.twin, *score(llm, random_tokens(0, 200), 10), None, model.cache_scales)
        chunks = [{"type": "image", "image": Image.new("RGB", (112, 112), colour)} for colour in ("red", "blue", "red")]
        prompts = [{"prompt_token_ids": [5, MEDIA_TOKEN, 6], "multi_modal_data": {"vision_chunk": c}} for c in chunks]
        red, blue, again = (llm.generate(prompt, greedy(4), use_tqdm=False)[0] for prompt in prompts)
    assert (len(red.prompt_token_ids), again.num_cached_tokens) == (18, 16)
    first, other, repeated = (result.outputs[0].cumulative_logprob for result in (red, blue, again))
    assert abs(first - repeated) < abs(first - other)
    assert not log.messages


def weight_types(model):
    kinds = {"experts": (RoutedExperts, "w2_weight"), "o_proj": (LinearBase, "weight")}
    return {
        part: {
            getattr(layer, weight).dtype
            for name, layer in model.named_modules()
            if isinstance(layer, kind) and name.endswith(part)
        }
        for part, (kind, weight) in kinds.items()
    }


@pytest.mark.parametrize("experts", ["auto", "keep"])
@pytest.mark.parametrize("quantization", ["fp8_blocks", *slow("fp8_tensors", "compressed_fp8")])
def test_fp8_experts_become_int4_unless_kept_and_the_rest_stays_fp8(published, quantization, experts):
    model = published(**MODELS["Qwen3-MoE"] | {"quantization": quantization})
    with start(model.path, {"experts": experts}) as llm:
        (types,) = llm.apply_model(weight_types)
        assert_agrees(
            model.twin, *score(llm, random_tokens(0, 200), 10), None if experts == "keep" else 32, rounding_of(llm)
        )
    assert types == {"experts": {FP8 if experts == "keep" else torch.int32}, "o_proj": {FP8}}


@pytest.mark.slow
def test_int4_experts_are_not_rounded_again(published, log):
    model = published(**MODELS["Kimi K2.5"])
    with start(model.path, **TEXT) as llm:
        tokens, logprobs = score(llm, random_tokens(0, 200), 10)
    once, twice = (Reference(model.twin, torch.float32, size).logprobs(tokens, (1, 1)) for size in (None, 32))
    assert distance(logprobs, once) < distance(logprobs, twice)
    assert "MiB on this rank, as in the checkpoint" in log.text


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm", "deepseek"])
def test_in_float32_sparse_attention_differs_only_by_the_rounding_of_the_indexers_keys(tiny, family, monkeypatch):
    """That rounding moves a token across the top-k now and then, which changes a logprob far more than noise does."""
    with start(tiny(family), dtype="float32", quantization="snug_guard") as llm:
        tokens, logprobs = score(llm, random_tokens(0, 200), 20)
    reference = Reference(tiny(family), torch.float32)
    monkeypatch.delattr(Fp8Cache, "update")
    alike = (logprobs - reference.logprobs(tokens, (1, 1))).abs()
    monkeypatch.setattr(Fp8Cache, "update_indexer", lambda cache, keys, layer: keys)
    unrounded = (logprobs - reference.logprobs(tokens, (1, 1))).abs()
    print(
        f"mean and largest: {alike.mean():.6f} {alike.max():.6f}; without {unrounded.mean():.6f} {unrounded.max():.6f}"
    )
    assert alike.median() < 1e-4
    assert torch.equal(alike[:64], unrounded[:64])
    assert unrounded[64:].mean() > 10 * alike[64:].mean()


def test_guard_covers_sparse_attention_and_its_indexer(published, log):
    with start(published(**MODELS["GLM-5.2"], scaled=True).path) as llm:
        assert "it does not check the slots that sparse attention derives for itself in cache group 0\n" in log.text
        groups = llm.collective_rpc(lambda worker: worker.model_runner.kv_cache_config.kv_cache_groups)[0]
        assert [sum("indexer" in name for name in group.layer_names) for group in groups] == [2]
        for name in (
            "table_names_another_requests_page",
            "hash_maps_to_an_unused_page",
            "unfilled_page_has_anothers_layer",
        ):
            log.clear()
            assert_caught(llm, log, *FAULTS[name])
        for layer in groups[0].layer_names:
            log.clear()
            assert_caught(llm, log, partial(flip_a_bit_in, layer), "checksum")


@pytest.mark.parametrize(
    "tensor", ["self_attn.o_proj.weight", "self_attn.o_proj.weight_scale_inv", "mlp.experts.1.up_proj.weight"]
)
def test_nan_in_an_fp8_checkpoint_is_refused(published, tmp_path, tensor):
    path = shutil.copytree(published(**MODELS["Qwen3-MoE"]).path, tmp_path / "damaged")
    tensors = {name: value.clone() for name, value in load_file(path / "model.safetensors").items()}
    tensors[f"model.layers.1.{tensor}"][0, 0] = -torch.nan
    save_file(tensors, path / "model.safetensors")
    with pytest.raises(ValueError, match=r"layers\.1\..* holds? NaN.* export the checkpoint again"), start(str(path)):
        pass
