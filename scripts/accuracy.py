"""GSM8K, perplexity and the recall of planted facts, through real servers: in 16 bits, with snug, and calibrated.

It needs `pip install 'lm-eval[api]'`. Each server's answers are kept in the folder, so a rerun goes on from there.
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

_CONTEXT, _FACTS, _SHOTS, _BATCH = 8192, 20, 5, 100
_UNROUNDED = "--kv-cache-dtype", "bfloat16", "--additional-config", '{"snug": {"experts": "keep"}}'
_ANIMALS = "otter heron badger lynx walrus falcon camel gecko moose panda raven shark tiger zebra bison crane dingo"
_ANIMALS += " ferret koala llama"


def _json_lines(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def _local(path: Path) -> dict[str, Any]:
    files = {"data_files": {"test": str(path)}}
    return {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": files, "test_split": "test"}


def _harness(client: Any, model: str, task: dict[str, Any], length: int, **arguments: Any) -> list[dict[str, Any]]:
    import lm_eval

    server = {"model": model, "base_url": f"{client.base_url}completions", "max_length": length, "timeout": 3600}
    found = lm_eval.simple_evaluate(
        "local-completions", server | {"num_concurrent": _BATCH}, [task], bootstrap_iters=0, **arguments
    )
    return sorted(found["samples"][task["task"]], key=lambda sample: sample["doc_id"])


def gsm8k(client: Any, model: str, args: argparse.Namespace) -> list[float]:
    """The last number is the answer. Every question has the same shots, the file's last, so the cache shares them."""
    questions = _json_lines(args.gsm8k)
    if len(questions) < args.questions + _SHOTS:
        sys.exit(f"{args.gsm8k} has {len(questions)} questions, and {_SHOTS} are the shots; lower --questions.")
    shots = [shot | {"answer": re.sub("<<.*?>>", "", shot["answer"])} for shot in questions[-_SHOTS:]]
    last = {"function": "regex", "group_select": -1, "regex_pattern": r"-?\d[\d,]*(?:\.\d*[1-9])?"}
    task = _local(args.gsm8k) | {
        "task": "gsm8k_fixed_shots",
        "output_type": "generate_until",
        "description": "".join("Question: {question}\nAnswer: {answer}\n\n".format(**shot) for shot in shots),
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "{{answer.split('#### ')[-1]}}",
        "generation_kwargs": {"until": ["Question:"], "do_sample": False, "max_gen_toks": 256},
        "filter_list": [{"name": "last", "filter": [last, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [","]}],
    }
    samples = _harness(client, model, task, 2048, limit=args.questions)
    return [float(sample["exact_match"]) for sample in samples]


def perplexity(client: Any, model: str, args: argparse.Namespace) -> list[list[float]]:
    """Each document's log-likelihood and its words."""
    task = _local(args.text) | {"task": "text", "output_type": "loglikelihood_rolling", "doc_to_text": ""}
    task |= {"doc_to_target": "{{text}}", "metric_list": [{"metric": "word_perplexity"}]}
    return [list(sample["word_perplexity"]) for sample in _harness(client, model, task, 512)]


def recall(client: Any, model: str, args: argparse.Namespace) -> list[float]:
    """Facts lie at even depths in one long prompt, and each is asked for by itself."""
    from transformers import AutoTokenizer

    tokenizer, rng = AutoTokenizer.from_pretrained(model), random.Random(0)
    text = "\n".join(document["text"] for document in _json_lines(args.text))
    tokens, step = tokenizer.encode(text, add_special_tokens=False), _CONTEXT // _FACTS - 16
    if len(tokens) < _CONTEXT:
        sys.exit(f"{args.text} has {len(tokens)} tokens; give one with {_CONTEXT} or more.")
    codes = {animal: str(rng.randrange(10_000, 100_000)) for animal in _ANIMALS.split()}
    prompt = "".join(
        f"{tokenizer.decode(tokens[index * step :][:step])}\n\nThe secret code of the {animal} is {code}.\n\n"
        for index, (animal, code) in enumerate(codes.items())
    )
    found = []
    for animal, code in codes.items():
        messages = [{"role": "user", "content": f"{prompt}What is the secret code of the {animal}?"}]
        reply = client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=20)
        found.append(float(code in reply.choices[0].message.content))
    return found


def measure(folder: Path, model: str, flags: tuple[str, ...], args: argparse.Namespace) -> dict[str, Any]:
    from rig.servers import serve

    folder.mkdir(parents=True, exist_ok=True)
    files = {task: folder / f"{task.__name__}.json" for task in (gsm8k, perplexity, recall)}
    if missing := [task for task, file in files.items() if not file.exists()]:
        with serve(folder, model, "--quantization", "snug", "--max-model-len", str(2 * _CONTEXT), *flags) as client:
            for task in missing:
                files[task].write_text(json.dumps(task(client, model, args)))
    return {task.__name__: json.loads(file.read_bytes()) for task, file in files.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the answers and the servers' logs")
    parser.add_argument("--model", type=checkpoint, default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--compressed", type=checkpoint, required=True, help="the model after snug compress --data")
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's test.jsonl")
    parser.add_argument("--questions", type=int, default=300)
    parser.add_argument("--text", type=Path, required=True, help='JSON Lines with "text"')
    args = parser.parse_args()
    resume(args.folder, "*/*.json", vars(args) | {"folder": None})
    servers = {"bf16": (args.model, _UNROUNDED), "defaults": (args.model, ())}
    servers["calibrated"] = args.compressed, ()
    results = {name: measure(args.folder / name, *server, args) for name, server in servers.items()}
    for name, found in results.items():
        gains = [100 * (ours - theirs) for ours, theirs in zip(found["gsm8k"], results["bf16"]["gsm8k"], strict=True)]
        paired = f"{statistics.mean(gains):+.1f} ± {1.96 * statistics.stdev(gains) / len(gains) ** 0.5:.1f}"
        likelihood, words = map(sum, zip(*found["perplexity"], strict=True))
        print(
            f"{name:11} GSM8K {statistics.mean(found['gsm8k']):.1%} ({paired} points)   "
            f"word perplexity {math.exp(-likelihood / words):.1f}   facts {sum(found['recall']):.0f} of {_FACTS}"
        )


if __name__ == "__main__":
    main()
