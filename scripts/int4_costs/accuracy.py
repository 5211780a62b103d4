"""KL from a 16-bit cache, by the method of `snug eval`, where that command does not reach."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer
from vllm import SamplingParams, TokensPrompt

from engine_ext.cli.eval.measures import Predictions, compare, interval

from rig.engines import generate, greedy, start

_NUM_TOP_TOKENS = 256
_NUM_ANSWERS = 7  # At each context. They are its last tokens.
_ANSWER_TOKENS = 64
_LIMITS = {"max_num_batched_tokens": 1024}

# The --kv-cache-dtype and the option "calibration" of each engine.
_CACHES = {"reference": ("bfloat16", "off"), "stock FP8": ("fp8", "off"), "snug_int4": ("snug_int4", "auto")}


def _tokens_of(model: str, text: Path, needed: int) -> list[int]:
    tokens = AutoTokenizer.from_pretrained(model).encode(text.read_text("utf-8"))
    if len(tokens) < needed:
        sys.exit(f"{text} has {len(tokens):,} tokens, and this needs {needed:,}; give a longer text.")
    return tokens


def _rounded(estimates: np.ndarray) -> dict[str, float]:
    return {name: round(value, 4) for name, value in interval(estimates).items()}


def _decode_after_hits(llm: Any, tokens: list[int], context: int) -> list[Predictions]:
    """Each request finds all but one token of its prompt in the prefix cache, and is made to answer with the text."""
    starts = range(context - _NUM_ANSWERS * _ANSWER_TOKENS + 1, context, _ANSWER_TOKENS)
    prompts = [TokensPrompt(prompt_token_ids=tokens[:first]) for first in starts]
    common = {"max_tokens": _ANSWER_TOKENS, "logprobs": _NUM_TOP_TOKENS, "flat_logprobs": True, "detokenize": False}
    answers = [SamplingParams(trace_decode_token_ids=tokens[first:][:_ANSWER_TOKENS], **common) for first in starts]
    predictions = []
    for first, result in zip(starts, llm.generate(prompts, answers, use_tqdm=False), strict=True):
        (output,) = result.outputs
        assert result.num_cached_tokens == first - 1, "the prompt was not a prefix hit"
        assert list(output.token_ids) == tokens[first:][:_ANSWER_TOKENS]
        columns = (output.logprobs.token_ids, output.logprobs.logprobs)
        predictions.append(Predictions(*(np.array(column).reshape(_ANSWER_TOKENS, -1) for column in columns)))
    return predictions


def _predictions_in(cache: str, model: str, tokens: list[int], contexts: list[int]) -> dict[int, list[Predictions]]:
    print(cache, file=sys.stderr)
    cache_dtype, calibration = _CACHES[cache]
    arguments = {"enable_trace_replay": True, "max_logprobs": _NUM_TOP_TOKENS, "prefix_cache_retention_interval": None}
    options = {"experts": "keep", "calibration": calibration}
    with start(model, options, _LIMITS, kv_cache_dtype=cache_dtype, **arguments) as llm:
        generate(llm, tokens[: max(contexts)], greedy(1))
        return {context: _decode_after_hits(llm, tokens, context) for context in contexts}


def in_decode(model: str, text: Path, contexts: list[int]) -> dict[str, Any]:
    if any(context % _ANSWER_TOKENS or context <= _NUM_ANSWERS * _ANSWER_TOKENS for context in contexts):
        sys.exit(f"Each context must be a multiple of {_ANSWER_TOKENS}, from {(_NUM_ANSWERS + 1) * _ANSWER_TOKENS}.")
    tokens = _tokens_of(model, text, max(contexts) + 1)
    predictions = {cache: _predictions_in(cache, model, tokens, contexts) for cache in _CACHES}

    results = {}
    for context in contexts:
        fp8, int4 = (
            compare(predictions["reference"][context], predictions[name][context])["kl"]
            for name in ("stock FP8", "snug_int4")
        )
        results[str(context)] = {"stock FP8": _rounded(fp8), "snug_int4": _rounded(int4), "ratio": _rounded(int4 / fp8)}
    return results


def of_llama_cpp(model: str, text: Path, context: int, num_samples: int) -> dict[str, Any]:
    """Its reference is llama.cpp itself with an FP16 cache. The perplexity shows that the model was converted right."""
    from llama_cpp_kl import predictions_of

    import llama_cpp_peer as peer

    tokens = _tokens_of(model, text, num_samples * context)
    samples = [tokens[first : first + context] for first in range(0, num_samples * context, context)]
    predictions = {}
    for is_q4_0 in (False, True):
        with peer.start(peer.converted(model), context, flash_attention=True, is_cache_q4_0=is_q4_0) as engine:
            predictions[is_q4_0] = [predictions_of(engine.logits_of(sample), sample) for sample in samples]
    return {name: _rounded(estimates) for name, estimates in compare(predictions[False], predictions[True]).items()}
