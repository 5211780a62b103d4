"""Tokens a second for prefill and decode, through the real engine with its default flags.

    python scripts/cpu_benchmark.py                      # the installed snug alone
    python scripts/cpu_benchmark.py --llama-cpp          # this clone beside llama.cpp; see llama_cpp_peer.py
    python scripts/cpu_benchmark.py --llama-cpp --avx2   # the same, with both held to AVX2
    python scripts/cpu_benchmark.py --against ../before  # this clone beside another clone of snug
    python scripts/cpu_benchmark.py --peer '{"prefill": 150, "decode_8": 70, "decode_1": 45}'

Prefill is the median of eight prompts sent one at a time; decode is the median step of eight requests, and of one,
after such a prompt. A shared machine's speed drifts, so --llama-cpp and --against run the two sides in turn, each in a
process of its own, and give the median of the runs' ratios. Take the figures for --peer just before the run.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

SCRIPTS = Path(__file__).resolve().parent
CLONE = SCRIPTS.parent

# The method, which llama_cpp_peer.py shares.
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
NUM_PROMPTS = 8
DECODE_STEPS = 32
FIGURES = ("prefill", "decode_8", "decode_1")

Rates = dict[str, float]  # Tokens a second, for each of FIGURES.

_DEFAULT_RUNS = 3


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that llama_cpp_peer.py takes too."""
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--context", type=positive, default=512, help="tokens in each prompt")
    parser.add_argument("--gguf", type=Path, help="llama.cpp's copy of the model (default: under build/llama_cpp)")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the rates to this file, as JSON")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def print_rates(rates: Rates, peer: Rates | None = None) -> None:
    for name in FIGURES:
        line = f"{name:9} {rates[name]:7.1f} tokens/s"
        if peer:
            line += f"   peer {peer[name]:7.1f}   ratio {rates[name] / peer[name]:.2f}"
        print(line, flush=True)


# Timing snug. vLLM is imported late, because neither llama.cpp's process nor the one that takes turns needs it.


def random_prompt(llm: Any, length: int) -> dict[str, list[int]]:
    """It is random, so that the prefix cache never helps."""
    return {"prompt_token_ids": random.choices(range(llm.model_config.get_vocab_size()), k=length)}


def prefill_rate(llm: Any, context: int) -> float:
    from vllm import SamplingParams

    seconds = []
    for _ in range(NUM_PROMPTS):
        prompt = random_prompt(llm, context)
        started = time.perf_counter()
        llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        seconds.append(time.perf_counter() - started)
    return context / statistics.median(seconds)


def decode_rate(llm: Any, context: int, num_requests: int) -> float:
    """Only the steps in which every request returns a token count."""
    from vllm import SamplingParams

    engine = llm.llm_engine
    # The extra tokens are for the steps in which some requests still prefill.
    params = SamplingParams(temperature=0, max_tokens=DECODE_STEPS + 4, ignore_eos=True)
    for request in range(num_requests):
        engine.add_request(f"{num_requests}-{request}", random_prompt(llm, context), params)
    step_ends = []
    while engine.has_unfinished_requests():
        outputs = engine.step()
        if len(outputs) == num_requests:
            step_ends.append(time.perf_counter())
    seconds = [later - earlier for earlier, later in itertools.pairwise(step_ends)]
    return num_requests / statistics.median(seconds)


def time_snug(model: str, context: int) -> Rates:
    from vllm import LLM

    import engine_ext

    print(f"Timing the snug in {Path(engine_ext.__file__).parents[1]}", file=sys.stderr)
    random.seed(0)
    llm = LLM(model, quantization="snug")
    return {
        "prefill": prefill_rate(llm, context),
        "decode_8": decode_rate(llm, context, 8),
        "decode_1": decode_rate(llm, context, 1),
    }


# Taking turns with a peer.


class Side(NamedTuple):
    """One side of a comparison."""

    name: str
    command: list[str]  # A script, and the arguments that only it takes.
    import_from: Path  # This folder comes first in the script's PYTHONPATH.


def snug_in(clone: Path) -> Side:
    """Whichever clone is timed, the script is this one, so the method is the same."""
    return Side(f"snug in {clone}", [str(SCRIPTS / "cpu_benchmark.py")], clone)


def llama_cpp(gguf: Path | None) -> Side:
    command = [str(SCRIPTS / "llama_cpp_peer.py")]
    if gguf:
        command += ["--gguf", str(gguf)]
    return Side("llama.cpp", command, SCRIPTS)


def time_in_own_process(side: Side, flags: list[str]) -> Rates:
    """The process's output goes to stderr, which leaves stdout to the results."""
    paths = [str(side.import_from)]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rates.json")
        command = [sys.executable, *side.command, *flags, "--save", str(file)]
        if subprocess.run(command, env=environment, stdout=sys.stderr).returncode != 0:
            sys.exit(f"Timing {side.name} failed; its output is above.")
        return json.loads(file.read_bytes())


def compare(peer: Side, flags: list[str], num_runs: int) -> list[dict[str, Rates]]:
    """In each run, the peer goes just before this clone."""
    runs = []
    ratios: dict[str, list[float]] = {name: [] for name in FIGURES}
    for run in range(1, num_runs + 1):
        theirs = time_in_own_process(peer, flags)
        ours = time_in_own_process(snug_in(CLONE), flags)
        print(f"Run {run} of {num_runs}, beside {peer.name}")
        print_rates(ours, theirs)
        runs.append({"snug": ours, "peer": theirs})
        for name in FIGURES:
            ratios[name].append(ours[name] / theirs[name])
    print("The median of the runs")
    for name, values in ratios.items():
        print(f"{name:9} ratio {statistics.median(values):.2f}   from {min(values):.2f} to {max(values):.2f}")
    return runs


# The command.


def peer_rates(text: str) -> Rates:
    try:
        given = json.loads(text)
        return {name: float(given[name]) for name in FIGURES}
    except (KeyError, TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"give a JSON object with a number for each of {', '.join(FIGURES)}") from None


def other_clone(text: str) -> Path:
    """Without this check, Python would fall back on the installed snug, and the ratios would mean nothing."""
    clone = Path(text).resolve()
    if not (clone / "engine_ext" / "plugin.py").is_file():
        raise argparse.ArgumentTypeError(
            f"{text} is not a clone of snug; make one with: git worktree add FOLDER COMMIT"
        )
    return clone


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_shared_arguments(parser)
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--peer", type=peer_rates, help="another engine's tokens a second, as JSON")
    peers.add_argument("--llama-cpp", action="store_true", help="take turns with llama.cpp")
    peers.add_argument("--against", type=other_clone, metavar="OTHER_CLONE", help="take turns with that clone of snug")
    parser.add_argument("--runs", type=positive, help=f"how many turns each side takes (default: {_DEFAULT_RUNS})")
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    args = parser.parse_args()
    takes_turns = args.llama_cpp or args.against
    if args.runs and not takes_turns:
        parser.error("--runs needs --llama-cpp or --against")
    if args.gguf and not args.llama_cpp:
        parser.error("--gguf needs --llama-cpp")
    return args


def main() -> None:
    args = parse_arguments()
    flags = ["--model", args.model, "--context", str(args.context)]
    num_runs = args.runs or _DEFAULT_RUNS
    if args.avx2:
        import avx2

        os.environ.update(avx2.FOR_SNUG | (avx2.for_llama_cpp() if args.llama_cpp else {}))
    results: Any
    if args.llama_cpp:
        results = compare(llama_cpp(args.gguf), flags, num_runs)
    elif args.against:
        results = compare(snug_in(args.against), flags, num_runs)
    else:
        results = time_snug(args.model, args.context)
        print_rates(results, args.peer)
    if args.save:
        args.save.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
