"""One engine's predictions for the samples."""

import copy
import os
import sys
from typing import Any

import numpy as np
from tqdm import tqdm
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.llm_engine import LLMEngine

from engine_ext.cli.eval.measures import Predictions
from engine_ext.cli.flags import parse_flags
from engine_ext.extend.cache_format import obstacle_to_fp8
from quant_methods.options import NAME, given_options

_LISTED = 256  # Tokens at each position.
_CHUNK = 64  # Some backends read a step's own keys unrounded, so a sample takes many steps, as decode does.
_EXPERT_OPTIONS, _CACHE_OPTIONS = ("group_size", "expert_kernels"), ("attention_kernels",)


def _arguments(model: str, flags: list[str], experts: bool, cache: str | None, group: int | None, length: int) -> Any:
    arguments = parse_flags("snug eval", model, flags)
    given = given_options(arguments.additional_config) or {}
    if arguments.quantization not in (None, NAME) or given.keys() - {*_EXPERT_OPTIONS, *_CACHE_OPTIONS}:
        allowed = ", ".join((*_EXPERT_OPTIONS, *_CACHE_OPTIONS))
        raise ValueError(f"It sets --quantization and snug's options itself; give none but {allowed}.")
    if arguments.kv_cache_dtype != "auto" and not arguments.kv_cache_dtype.startswith("fp8"):
        raise ValueError(f"It measures an FP8 cache; remove --kv-cache-dtype {arguments.kv_cache_dtype}.")
    if group and (given := {"group_size": group, **given})["group_size"] != group:
        raise ValueError(f'The experts of --compressed are in groups of {group}; remove the option "group_size".')
    kept = {key: given[key] for key in _EXPERT_OPTIONS * experts + _CACHE_OPTIONS * bool(cache) if key in given}
    options = {"experts": "auto" if experts else "keep", "calibration": cache or "off", **kept}
    arguments.quantization, arguments.additional_config = NAME, {**arguments.additional_config, NAME: options}
    config = arguments.create_model_config()
    if cache is None:
        arguments.kv_cache_dtype = "float16" if str(config.dtype).endswith(".float16") else "bfloat16"
    arguments.max_model_len, arguments.enable_chunked_prefill = length + 1, True
    arguments.max_num_batched_tokens = arguments.max_num_seqs = _CHUNK
    arguments.max_logprobs = min(_LISTED, config.get_vocab_size())
    arguments.enable_prefix_caching = False
    return arguments


def _models_own_method(arguments: Any) -> str | None:
    """Some models, such as DeepSeek V4, take their checkpoint to another method than the one that it names."""
    stock = copy.copy(arguments)
    stock.quantization = None
    model = stock.create_model_config()
    checkpoint = model.model_arch_config.quantization_config
    return model.quantization if checkpoint and model.quantization != checkpoint["quant_method"] else None


def predict(
    label: str,
    flags: list[str],
    samples: list[list[int]],
    group: int | None,
    model: str,
    experts: bool,
    cache: str | None,
) -> list[Predictions] | str:
    """`cache` is None for 16 bits, or else the option "calibration". All engines share a `group` size.

    Text is why this engine would not have what it is meant to measure, and would seem to lose nothing.
    """
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")  # So that a refusal arrives as itself.
    arguments = _arguments(model, flags, experts, cache, group, max(map(len, samples)))
    if experts and (method := _models_own_method(arguments)):
        return f"vLLM loads this checkpoint with its own method, {method}, whose experts snug does not round"
    config = arguments.create_engine_config(UsageContext.LLM_CLASS)
    if cache and not config.cache_config.cache_dtype.startswith("fp8"):
        return f"the cache is not FP8 here, because {obstacle_to_fp8(config)}"
    print(f"{label}: starting the engine", file=sys.stderr)
    engine, found = LLMEngine.from_vllm_config(config, UsageContext.LLM_CLASS, disable_log_stats=True), {}
    try:
        params = SamplingParams(
            temperature=0, max_tokens=1, prompt_logprobs=arguments.max_logprobs, flat_logprobs=True, detokenize=False
        )
        for index, sample in enumerate(samples):
            engine.add_request(str(index), tokens_input(sample), params)
        with tqdm(desc=label, total=len(samples), unit="sample") as progress:
            while engine.has_unfinished_requests():
                for output in filter(lambda output: output.finished, engine.step()):
                    if output.outputs[0].finish_reason == "error":
                        raise ValueError(f"The engine aborted a sample ({output.outputs[0].stop_reason}); see its log.")
                    columns, shape = output.prompt_logprobs, (len(output.prompt_token_ids) - 1, -1)
                    parts = (np.array(part).reshape(shape) for part in (columns.token_ids, columns.logprobs))
                    found[int(output.request_id)] = Predictions(*parts)
                    progress.update()
    finally:
        engine.engine_core.shutdown()
    return [found[index] for index in range(len(samples))]
