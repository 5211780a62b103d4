"""What `snug compress` writes, in snug's engine, in transformers and in a pool."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from engine_ext.cli.configs import read_config
from quant_methods.offline.compression.job import Recipe, compress

from rig.commands import snug
from rig.engines import score, start
from rig.models.checkpoints import GRANITE, Reference, random_tokens, round_to_int4, save_tiny, tiny_config
from rig.models.families import save_family
from rig.models.published import MODELS
from rig.models.texts import add_tokenizer, save_text
from rig.pools import answer, pair
from rig.processes import run_python
from rig.servers import PROGRAMS

SOURCES = {
    "qwen": MODELS["Qwen3-MoE"] | {"quantization": None},
    "qwen_fp8": MODELS["Qwen3-MoE"],
    "glm": MODELS["GLM-5.2"] | {"quantization": None},
    "glm_fp8": MODELS["GLM-5.2"],
    "mixtral": MODELS["Mixtral"] | {"scaled": True},
}
PROMPT = random_tokens(0, 40)


def compressed(source, folder):
    compress(source, read_config(source), folder / "out", Recipe(32))
    return str(folder / "out")


def assert_serves_as_its_source(source, output, **arguments):
    scores = []
    for checkpoint in (source, output):
        with start(checkpoint, **arguments) as llm:
            scores.append(score(llm, PROMPT, 8)[1])
    assert torch.equal(*scores)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm_fp8", "qwen_fp8", "mixtral"])
def test_output_has_the_codes_that_loading_makes(published, tmp_path, name):
    source = published(**SOURCES[name]).path
    assert_serves_as_its_source(source, compressed(source, tmp_path))


@pytest.mark.slow
def test_type_that_is_not_listed_is_tried_in_vllm_and_then_serves(tmp_path):
    source = str(save_family(tmp_path / "source", "granitemoehybrid"))
    snug("compress", source, tmp_path / "out", "--plain")
    assert_serves_as_its_source(source, str(tmp_path / "out"), kv_cache_memory_bytes=64 << 20)


@pytest.mark.parametrize("name", ["qwen", "qwen_fp8", "glm", "glm_fp8"])
def test_output_loads_in_transformers_with_the_same_logits(published, tmp_path, name):
    source = published(**SOURCES[name])
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        compressed(source.path, tmp_path),
        quantization_config=transformers.CompressedTensorsConfig(dequantize=True),
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values())
    reference = Reference(source.twin, torch.bfloat16, 32).model
    tokens = torch.tensor([PROMPT])
    for weight in model.parameters():  # The library widens FP8 to the dtype of its scales.
        weight.data = weight.data.bfloat16()
    with torch.no_grad():
        assert torch.equal(model(tokens).logits, reference(tokens).logits)


@pytest.mark.slow
def test_decode_pool_on_the_output_pairs_with_a_prefill_pool_on_its_source(prefiller, published, tmp_path):
    source = published(**SOURCES["glm_fp8"], scaled=True).path
    with pair(prefiller, compressed(source, tmp_path), prefill={"checkpoint": source}) as traffic:
        assert answer(traffic, PROMPT, prefiller.prefill(PROMPT)).finish_reason == "length"
        assert traffic.scheduler.guard_counts["snug_handoff_pages_verified"] == 3


@pytest.mark.slow
def test_granites_stacked_experts_decompress_in_the_library_and_serve(tmp_path):
    result = json.loads(
        subprocess.check_output([PROGRAMS / "snug", "compress", GRANITE, tmp_path, "--plain", "--json"])
    )
    assert result["output_bytes"] < 0.4 * result["source_bytes"]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template
    (scheme,) = QuantizationConfig(**read_config(str(tmp_path))["quantization_config"]).config_groups.values()
    source = load_file(hf_hub_download(GRANITE, "model.safetensors"))
    (shard,) = tmp_path.glob("*.safetensors")
    output = load_file(shard)
    stem = "model.layers.22.block_sparse_moe"
    gate, up = source[f"{stem}.input_linear.weight"][5].chunk(2)
    for name, weight in {"gate": gate, "up": up, "down": source[f"{stem}.output_linear.weight"][5]}.items():
        parts = {
            part: output[f"{stem}.experts.5.{name}_proj.{part}"]
            for part in ("weight_packed", "weight_scale", "weight_shape")
        }
        found = BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]
        assert torch.equal(found, round_to_int4(weight, 32).bfloat16())
    assert_serves_as_its_source(GRANITE, str(tmp_path), max_model_len=64)


def peak_bytes(*arguments, **environment):
    """The peak memory of a command. It includes the pages of the files that the command has mapped."""
    script = "from engine_ext.cli.main import main; main(); print(open('/proc/self/status').read())"
    status = run_python("-c", script, *map(str, arguments), **environment).stdout
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def save_layers(folder, count):
    """One shard of 50 MiB for each layer."""
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_local_experts": 32, "num_hidden_layers": 1}
    first_shard = Path(add_tokenizer(save_tiny(folder, **sizes))) / "model.safetensors"
    tensors = load_file(first_shard)
    for layer in range(1, count):
        own = {name.replace("layers.0", f"layers.{layer}"): tensors[name] for name in tensors if "layers.0" in name}
        save_file(own, folder / f"model-{layer}.safetensors")
    tiny_config("moe", **sizes | {"num_hidden_layers": count}).save_pretrained(folder)
    return first_shard.stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("has_data", [False, True])
def test_peak_memory_does_not_grow_with_the_checkpoint(tmp_path, has_data):
    data = ["--data", save_text(tmp_path).path, "--tokens", 512] if has_data else ["--plain"]
    peaks = []
    steady = {"MALLOC_MMAP_THRESHOLD_": "131072"}  # Left to adapt, glibc moves the peak by a shard between runs.
    for count in (2, 20):
        source = tmp_path / f"source-{count}"
        shard = save_layers(source, count)
        peaks.append(peak_bytes("compress", source, tmp_path / f"out-{count}", *data, **steady))
    print(f"shards of {shard >> 20} MiB; peaks of {peaks[0] >> 20} and {peaks[1] >> 20} MiB")
    if not has_data:
        assert peak_bytes("compress", source, tmp_path / "out", "--plain") < 2 * shard + 2**30
    assert peaks[1] < peaks[0] + (4 if has_data else 1) * shard  # The larger one has eighteen shards more.
