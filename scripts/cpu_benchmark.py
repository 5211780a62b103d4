"""Tokens a second for prefill and decode, through the real engine with its default flags.

    python scripts/cpu_benchmark.py --peer '{"prefill": 150, "decode_8": 70, "decode_1": 45}'

Prefill is the median of eight prompts sent one at a time; decode is the median step of eight requests, and of one,
after such a prompt. Take the peer's figures in the same run: a shared machine's speed drifts.
"""

import argparse
import itertools
import json
import random
import statistics
import time

from vllm import LLM, SamplingParams, TokensPrompt

FIGURES = ("prefill", "decode_8", "decode_1")
DECODE_STEPS = 32


def random_prompt(llm: LLM, length: int) -> TokensPrompt:
    """Random, so that the prefix cache never helps."""
    return TokensPrompt(prompt_token_ids=random.choices(range(llm.model_config.get_vocab_size()), k=length))


def prefill_rate(llm: LLM, context: int) -> float:
    times = []
    for _ in range(8):
        prompt, start = random_prompt(llm, context), time.perf_counter()
        llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        times.append(time.perf_counter() - start)
    return context / statistics.median(times)


def decode_rate(llm: LLM, context: int, requests: int) -> float:
    engine, arrivals = llm.llm_engine, []
    params = SamplingParams(temperature=0, max_tokens=DECODE_STEPS + 4, ignore_eos=True)
    for request in range(requests):
        engine.add_request(f"{requests}-{request}", random_prompt(llm, context), params)
    while engine.has_unfinished_requests():
        if len(engine.step()) == requests:
            arrivals.append(time.perf_counter())
    return requests / statistics.median(later - earlier for earlier, later in itertools.pairwise(arrivals))


def peer_figures(text: str) -> dict[str, float]:
    try:
        return {name: float(json.loads(text)[name]) for name in FIGURES}
    except (KeyError, TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"give a JSON object with a number for each of {', '.join(FIGURES)}") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--context", type=int, default=512, help="tokens in each prompt")
    parser.add_argument("--peer", type=peer_figures, help="another engine's tokens a second, as JSON")
    args = parser.parse_args()

    random.seed(0)
    llm = LLM(args.model, quantization="snug")
    rates = prefill_rate(llm, args.context), decode_rate(llm, args.context, 8), decode_rate(llm, args.context, 1)
    for name, rate in zip(FIGURES, rates, strict=True):
        beside = f"   peer {args.peer[name]:7.1f}   ratio {rate / args.peer[name]:.2f}" if args.peer else ""
        print(f"{name:9} {rate:7.1f} tokens/s{beside}")


if __name__ == "__main__":
    main()
