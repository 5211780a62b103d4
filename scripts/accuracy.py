"""GSM8K, perplexity and the recall of planted facts, through real servers: in 16 bits, with snug, and calibrated.

It needs `pip install 'lm-eval[api]'`. Each server's answers are kept in the folder, so a rerun goes on from there.
scripts/make_texts.py writes a file for --text.
"""

import argparse
import json
import math
import random
import re
import statistics
import sys
from pathlib import Path
from typing import Any

from runs import checkpoint, resume

_UNROUNDED = ("--kv-cache-dtype", "bfloat16", "--additional-config", '{"snug": {"experts": "keep"}}')
_CONCURRENCY = 100
_NUM_SHOTS = 5
_Z_95 = 1.96

# The test of recall plants a secret code for each animal in one long prompt.
_RECALL_CONTEXT = 8192
_TOKENS_PER_FACT = 16
_ANIMALS = [
    *("otter", "heron", "badger", "lynx", "walrus", "falcon", "camel", "gecko", "moose", "panda"),
    *("raven", "shark", "tiger", "zebra", "bison", "crane", "dingo", "ferret", "koala", "llama"),
]


def _read_json_lines(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def _local_dataset(path: Path) -> dict[str, Any]:
    """The keys that make a task of lm-evaluation-harness read this file."""
    return {
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"test": str(path)}},
        "test_split": "test",
    }


def _run_harness(
    client: Any, model: str, task: dict[str, Any], max_length: int, limit: int | None = None
) -> list[dict[str, Any]]:
    """The harness's record of each document, in the file's order."""
    import lm_eval

    server = {
        "model": model,
        "base_url": f"{client.base_url}completions",
        "max_length": max_length,
        "timeout": 3600,
        "num_concurrent": _CONCURRENCY,
    }
    results = lm_eval.simple_evaluate("local-completions", server, [task], bootstrap_iters=0, limit=limit)
    return sorted(results["samples"][task["task"]], key=lambda sample: sample["doc_id"])


def _shot(example: dict[str, str]) -> str:
    answer = re.sub("<<.*?>>", "", example["answer"])  # GSM8K marks its uses of a calculator so.
    return f"Question: {example['question']}\nAnswer: {answer}\n\n"


def gsm8k(client: Any, model: str, args: argparse.Namespace) -> list[float]:
    """1 for each question whose answer ends in the right number, and 0 for each other.

    Every question has the same shots, which are the file's last, so the prefix cache shares them.
    """
    examples = _read_json_lines(args.gsm8k)
    if len(examples) < args.questions + _NUM_SHOTS:
        sys.exit(f"{args.gsm8k} has {len(examples)} questions, and {_NUM_SHOTS} are the shots; lower --questions.")
    last_number = {"function": "regex", "group_select": -1, "regex_pattern": r"-?\d[\d,]*(?:\.\d*[1-9])?"}
    task = _local_dataset(args.gsm8k) | {
        "task": "gsm8k_fixed_shots",
        "output_type": "generate_until",
        "description": "".join(_shot(example) for example in examples[-_NUM_SHOTS:]),
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "{{answer.split('#### ')[-1]}}",
        "generation_kwargs": {"until": ["Question:"], "do_sample": False, "max_gen_toks": 256},
        "filter_list": [{"name": "last", "filter": [last_number, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [","]}],
    }
    samples = _run_harness(client, model, task, max_length=2048, limit=args.questions)
    return [float(sample["exact_match"]) for sample in samples]


def perplexity(client: Any, model: str, args: argparse.Namespace) -> list[list[float]]:
    """For each document, its log-likelihood and its number of words."""
    task = _local_dataset(args.text) | {
        "task": "text",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "word_perplexity"}],
    }
    samples = _run_harness(client, model, task, max_length=512)
    return [list(sample["word_perplexity"]) for sample in samples]


def _text_with_facts(model: str, path: Path, codes: dict[str, str]) -> str:
    """The start of the file's text, with the facts at even depths."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    text = "\n".join(document["text"] for document in _read_json_lines(path))
    tokens = tokenizer.encode(text, add_special_tokens=False)
    if len(tokens) < _RECALL_CONTEXT:
        sys.exit(f"{path} has {len(tokens)} tokens; give one with {_RECALL_CONTEXT} or more.")
    passage_length = _RECALL_CONTEXT // len(codes) - _TOKENS_PER_FACT
    parts = []
    for index, (animal, code) in enumerate(codes.items()):
        start = index * passage_length
        passage = tokenizer.decode(tokens[start : start + passage_length])
        parts.append(f"{passage}\n\nThe secret code of the {animal} is {code}.\n\n")
    return "".join(parts)


def recall(client: Any, model: str, args: argparse.Namespace) -> list[float]:
    """1 for each planted fact that the model gives when asked for it alone, and 0 for each other."""
    rng = random.Random(0)
    codes = {animal: str(rng.randrange(10_000, 100_000)) for animal in _ANIMALS}
    text = _text_with_facts(model, args.text, codes)
    scores = []
    for animal, code in codes.items():
        messages = [{"role": "user", "content": f"{text}What is the secret code of the {animal}?"}]
        reply = client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=20)
        scores.append(float(code in reply.choices[0].message.content))
    return scores


_TASKS = {"gsm8k": gsm8k, "perplexity": perplexity, "recall": recall}


def measure(folder: Path, model: str, flags: tuple[str, ...], args: argparse.Namespace) -> dict[str, Any]:
    """The results of each task. A server is started only for those that the folder lacks."""
    from rig.servers import serve

    folder.mkdir(parents=True, exist_ok=True)
    files = {name: folder / f"{name}.json" for name in _TASKS}
    missing = [name for name, file in files.items() if not file.exists()]
    if missing:
        max_model_len = str(2 * _RECALL_CONTEXT)
        with serve(folder, model, "--quantization", "snug", "--max-model-len", max_model_len, *flags) as client:
            for name in missing:
                results = _TASKS[name](client, model, args)
                files[name].write_text(json.dumps(results))
    return {name: json.loads(file.read_bytes()) for name, file in files.items()}


def _paired_difference(scores: list[float], baseline: list[float]) -> str:
    """In percentage points, with a 95% interval."""
    differences = [100 * (ours - theirs) for ours, theirs in zip(scores, baseline, strict=True)]
    standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
    return f"{statistics.mean(differences):+.1f} ± {_Z_95 * standard_error:.1f}"


def _word_perplexity(documents: list[list[float]]) -> float:
    log_likelihood = sum(likelihood for likelihood, _ in documents)
    num_words = sum(words for _, words in documents)
    return math.exp(-log_likelihood / num_words)


def _summary(results: dict[str, Any], baseline: dict[str, Any]) -> str:
    difference = _paired_difference(results["gsm8k"], baseline["gsm8k"])
    return (
        f"GSM8K {statistics.mean(results['gsm8k']):.1%} ({difference} points)   "
        f"word perplexity {_word_perplexity(results['perplexity']):.1f}   "
        f"facts {sum(results['recall']):.0f} of {len(_ANIMALS)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the answers and the servers' logs")
    parser.add_argument("--model", type=checkpoint, default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--compressed", type=checkpoint, required=True, help="the model after snug compress --data")
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's test.jsonl")
    parser.add_argument("--questions", type=int, default=300)
    parser.add_argument("--text", type=Path, required=True, help='JSON Lines with "text"')
    args = parser.parse_args()
    resume(args.folder, "*/*.json", vars(args) | {"folder": None})  # The folder may have been moved.
    results = {
        "bf16": measure(args.folder / "bf16", args.model, _UNROUNDED, args),
        "defaults": measure(args.folder / "defaults", args.model, (), args),
        "calibrated": measure(args.folder / "calibrated", args.compressed, (), args),
    }
    for server in results:
        print(f"{server:11} {_summary(results[server], results['bf16'])}")


if __name__ == "__main__":
    main()
