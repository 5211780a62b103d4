"""One engine's outputs. This runs in the engine's own process."""

import copy
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tqdm import tqdm
from vllm import RequestOutput, SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.inputs import tokens_input
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.llm_engine import LLMEngine

from engine_ext.cache_format.choice import obstacle_to_fp8
from engine_ext.cli.eval.inputs import MAX_REPLY_TOKENS, Inputs, Outputs
from engine_ext.cli.eval.measures import Predictions
from engine_ext.cli.eval.recall import recalled
from engine_ext.cli.eval.settings import Setting, Skipped
from engine_ext.cli.flags import parse_flags
from quant_methods.formats import INT4_CACHE
from quant_methods.options import NAME, given_options

_NUM_TOP_TOKENS = 256  # The engine lists this many tokens at each position.
_NUM_TIED_TOKENS = 4  # For recall, it lists only enough to see which of several equally likely ones would win.
# Some backends read a step's own keys unrounded. So a sample takes many short steps, which must read the cache.
_TOKENS_PER_STEP = 64
_FIT_CONTEXT_TO_CACHE = -1  # As --max-model-len, it means the model's context, or as much of it as the cache holds.
# These are the only options of snug's that the user may give.
_EXPERT_OPTIONS = ("group_size", "expert_kernels")
_CACHE_OPTIONS = ("attention_kernels",)
_COMMON_OPTIONS = ("self_check", "avoid_kernels")


def _users_options(arguments: EngineArgs, group_size: int | None) -> dict[str, Any]:
    """Refuses the flags that would change what is measured."""
    given = dict(given_options(arguments.additional_config) or {})
    allowed = _EXPERT_OPTIONS + _CACHE_OPTIONS + _COMMON_OPTIONS
    if arguments.quantization not in (None, NAME) or any(key not in allowed for key in given):
        raise ValueError(f"It sets --quantization and snug's options itself; give none but {', '.join(allowed)}.")
    if arguments.kv_cache_dtype not in ("auto", INT4_CACHE) and not arguments.kv_cache_dtype.startswith("fp8"):
        raise ValueError(f"It measures an FP8 or a 4-bit cache; remove --kv-cache-dtype {arguments.kv_cache_dtype}.")
    if group_size:
        given.setdefault("group_size", group_size)
        if given["group_size"] != group_size:
            raise ValueError(
                f'The experts of --compressed are in groups of {group_size}; remove the option "group_size".'
            )
    return given


def _options_for(setting: Setting, users_options: Mapping[str, Any]) -> dict[str, Any]:
    """Of the user's options, a setting gets only those that apply to it. snug would refuse the others."""
    options = {"experts": setting.experts, "calibration": setting.calibration}
    applicable = list(_COMMON_OPTIONS)
    if setting.int4_experts:
        applicable += _EXPERT_OPTIONS
    if setting.rounds_cache:
        applicable += _CACHE_OPTIONS
    return options | {key: users_options[key] for key in applicable if key in users_options}


def _engine_arguments(setting: Setting, flags: list[str], group_size: int | None, max_length: int) -> EngineArgs:
    arguments = parse_flags("snug eval", setting.model, flags)
    options = _options_for(setting, _users_options(arguments, group_size))
    arguments.quantization = NAME
    arguments.additional_config = {**arguments.additional_config, NAME: options}

    model_config = arguments.create_model_config()
    if not setting.rounds_cache:
        arguments.kv_cache_dtype = "float16" if model_config.dtype == torch.float16 else "bfloat16"
    elif arguments.kv_cache_dtype == INT4_CACHE and setting.calibration == "off":
        arguments.kv_cache_dtype = "auto"  # A plain row has stock vLLM's FP8, for comparison.
    arguments.max_logprobs = min(_NUM_TOP_TOKENS, model_config.get_vocab_size())
    # The cache is fitted to the whole context, so that stays as a server would have it, unless the inputs need more.
    if arguments.max_model_len in (None, _FIT_CONTEXT_TO_CACHE):
        arguments.max_model_len = _FIT_CONTEXT_TO_CACHE
    else:
        arguments.max_model_len = max(arguments.max_model_len, max_length)
    arguments.enable_chunked_prefill = True
    arguments.max_num_batched_tokens = _TOKENS_PER_STEP
    arguments.max_num_seqs = _TOKENS_PER_STEP
    return arguments


def _models_own_method(arguments: EngineArgs) -> str | None:
    """Some models, such as DeepSeek V4, take their checkpoint to another method than the one that it names."""
    stock_arguments = copy.copy(arguments)
    stock_arguments.quantization = None
    model_config = stock_arguments.create_model_config()
    checkpoints_quantization = model_config.model_arch_config.quantization_config
    if checkpoints_quantization and model_config.quantization != checkpoints_quantization["quant_method"]:
        return model_config.quantization
    return None


def _run(engine: LLMEngine, prompts: list[list[int]], params: SamplingParams, label: str) -> list[RequestOutput]:
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), tokens_input(prompt), params)
    outputs = {}
    with tqdm(desc=label, total=len(prompts), unit="prompt") as progress:
        while engine.has_unfinished_requests():
            for output in engine.step():
                if output.finished:
                    outputs[int(output.request_id)] = _require_success(output)
                    progress.update()
    return [outputs[index] for index in range(len(prompts))]


def _require_success(output: RequestOutput) -> RequestOutput:
    (completion,) = output.outputs
    if completion.finish_reason == "error":
        raise ValueError(f"The engine aborted a prompt ({completion.stop_reason}); see its log.")
    return output


def _predict(engine: LLMEngine, prompts: list[list[int]], num_top_tokens: int, label: str) -> list[Predictions]:
    """A request for its prompt's logprobs takes no prefix hit."""
    params = SamplingParams(
        temperature=0, max_tokens=1, prompt_logprobs=num_top_tokens, flat_logprobs=True, detokenize=False
    )
    predictions = []
    for output in _run(engine, prompts, params, label):
        num_positions = len(output.prompt_token_ids) - 1  # Nothing predicts the first token.
        tokens = np.array(output.prompt_logprobs.token_ids).reshape(num_positions, -1)
        logprobs = np.array(output.prompt_logprobs.logprobs).reshape(num_positions, -1)
        predictions.append(Predictions(tokens, logprobs))
    return predictions


def _outputs_of(engine: LLMEngine, inputs: Inputs, label: str) -> Outputs:
    model_config = engine.model_config
    longest = inputs.longest_sequence()
    if longest > model_config.max_model_len:
        raise ValueError(
            f"The engine holds {model_config.max_model_len:,} tokens, and an input needs {longest:,}; "
            "give the cache more memory, or lower --recall-length or --sample-length."
        )
    predictions = _predict(engine, inputs.samples, model_config.max_logprobs, label)

    facts = []
    if inputs.recall is not None:
        (recall_predictions,) = _predict(engine, [inputs.recall.tokens], _NUM_TIED_TOKENS, f"{label}, recall")
        facts = recalled(inputs.recall, recall_predictions)

    replies = []
    if inputs.tool_prompts:
        params = SamplingParams(temperature=0, max_tokens=MAX_REPLY_TOKENS, detokenize=False)
        for output in _run(engine, inputs.tool_prompts, params, f"{label}, tool calls"):
            replies.append(list(output.outputs[0].token_ids))
    return Outputs(predictions, facts, replies)


def predict(
    label: str, setting: Setting, flags: list[str], inputs: Inputs, group_size: int | None
) -> Outputs | Skipped:
    """`group_size` is that of `--compressed`, which all the engines must then share."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # From another process, a refusal would lose its message.
    arguments = _engine_arguments(setting, flags, group_size, inputs.longest_sequence())
    if setting.int4_experts:
        method = _models_own_method(arguments)
        if method:
            return Skipped(
                f"vLLM loads this checkpoint with its own method, {method}, whose experts snug does not round"
            )
    config = arguments.create_engine_config(UsageContext.LLM_CLASS)
    if setting.rounds_cache and not config.cache_config.cache_dtype.startswith(("fp8", INT4_CACHE)):
        return Skipped(f"the cache is not FP8 here, because {obstacle_to_fp8(config)}")

    print(f"{label}: starting the engine", file=sys.stderr)
    engine = LLMEngine.from_vllm_config(config, UsageContext.LLM_CLASS, disable_log_stats=True)
    try:
        return _outputs_of(engine, inputs, label)
    finally:
        engine.engine_core.shutdown()
