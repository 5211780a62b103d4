"""Real engines in the test's own process, where a test can step them and reach the scheduler."""

import contextlib
import gc
import os
from unittest import mock

import pytest
import torch
from vllm import LLM, SamplingParams, TokensPrompt
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms import current_platform

from attention_backends.calibrated import applied_calibration
from engine_ext.cli import traffic

on_the_cpu = pytest.mark.skipif(not current_platform.is_cpu(), reason="about the CPU platform")

torch._dynamo.config.recompile_limit = 64  # vLLM's logprobs compile anew for each model that this process serves.

BLOCK_SIZE = 16
TINY = {
    "skip_tokenizer_init": True,
    "block_size": BLOCK_SIZE,
    "kv_cache_memory_bytes": 4 << 20,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 128,
}


def slow(*values):
    """For `parametrize`. A tuple is the arguments of one case."""
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.slow) for case in values]


@contextlib.contextmanager
def _quick_garbage_collection():
    """vLLM collects garbage ten times in an engine's life, which over all the imports is most of a tiny one's time.

    So what exists before the engine is frozen, and stays so. The engine's own objects are collected as usual.
    """
    is_beside_another_engine = isinstance(gc.freeze, mock.Mock)
    if is_beside_another_engine:
        yield
        return
    gc.collect()
    gc.freeze()
    with mock.patch.object(gc, "freeze"), mock.patch.object(gc, "unfreeze"):
        yield


@contextlib.contextmanager
def start(checkpoint, options=None, defaults=TINY, **arguments):
    arguments = {"quantization": "snug", **defaults, **arguments}
    if os.environ.get("TRITON_INTERPRET") and current_platform.is_cpu():
        arguments["enforce_eager"] = True  # Skips the warm-up that compiles Triton kernels.
    if os.environ.get("TRITON_INTERPRET") and arguments["quantization"] == "snug":
        options = {"self_check": False} | (options or {})  # The interpreter takes up to a minute over it.
    if options is not None:
        arguments["additional_config"] = {"snug": options}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_quick_garbage_collection())
        stack.callback(gc.collect)
        stack.callback(cleanup_dist_env_and_memory)
        with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
            llm = LLM(checkpoint, **arguments)
        stack.callback(llm.llm_engine.engine_core._finalizer)  # Now, or it would tear down the next engine's groups.
        yield llm


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def _fit_on_a_rank(worker):
    calibration = applied_calibration(worker.vllm_config)
    return calibration and calibration.layers


def fits_of(llm):
    """Each rank's layers of the fit. None for MLA, or without a fit."""
    return llm.collective_rpc(_fit_on_a_rank)


def rounding_of(llm):
    """The `cache_scales` with which `Reference` rounds its cache as this engine does under the defaults."""
    return fits_of(llm)[0] or (1.0, 1.0)


def greedy(tokens, **options):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False, **options)


def generate(llm, prompt, params):
    return llm.generate(TokensPrompt(prompt_token_ids=prompt), params, use_tqdm=False)[0]


def chosen_logprobs(tokens, logprobs):
    return torch.tensor([entry[token].logprob for token, entry in zip(tokens, logprobs, strict=True)])


def score(llm, prompt, new_tokens):
    """The prompt with its continuation, and the logprob of each token after the first: prefill's, then decode's."""
    result = generate(llm, prompt, greedy(new_tokens, prompt_logprobs=0))
    tokens = [*prompt, *result.outputs[0].token_ids]
    return tokens, chosen_logprobs(tokens[1:], [*result.prompt_logprobs[1:], *result.outputs[0].logprobs])


class Traffic(traffic.Traffic):
    def __init__(self, llm):
        super().__init__(llm.llm_engine)
