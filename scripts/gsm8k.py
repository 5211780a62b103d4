"""GSM8K through real servers: in 16 bits, with the flag alone, and from each compressed checkpoint that is given.

Each server's scores are kept in the folder, so a rerun goes on from there.
"""

import argparse
import json
import math
import re
import statistics
from pathlib import Path

from runs import checkpoint, resume

_UNROUNDED = ("--kv-cache-dtype", "bfloat16", "--additional-config", '{"snug": {"experts": "keep"}}')
_MAX_ANSWER_TOKENS = 256
_Z_95 = 1.96
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")

# The shots are none of GSM8K's, so every question of the file can be asked.
_SHOTS = """\
Question: A baker makes 6 trays of 14 rolls and sells 59 of them. How many rolls are left?
Answer: The baker makes 6 * 14 = 84 rolls.
There are 84 - 59 = 25 rolls left.
#### 25

Question: A ticket costs $12, and a child pays half. What do 2 adults and 3 children pay in all?
Answer: A child pays 12 / 2 = $6.
The adults pay 2 * 12 = $24, and the children pay 3 * 6 = $18.
They pay 24 + 18 = $42 in all.
#### 42

Question: A tank holds 240 litres and is 25% full. A pump adds 15 litres a minute. In how many minutes is it full?
Answer: The tank has 240 * 0.25 = 60 litres.
It needs 240 - 60 = 180 more litres.
That takes 180 / 15 = 12 minutes.
#### 12

"""


def is_right(reply: str, solution: str) -> bool:
    """Whether the reply's last number is the solution's."""
    found = [float(number.replace(",", "")) for number in _NUMBER.findall(reply)]
    return found[-1:] == [float(solution.rpartition("#### ")[2].replace(",", ""))]


def scores_of(folder: Path, model: str, flags: tuple[str, ...], examples: list[dict[str, str]]) -> list[bool]:
    from rig.servers import serve

    file = folder / "scores.json"
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        prompts = [f"{_SHOTS}Question: {example['question']}\nAnswer:" for example in examples]
        with serve(folder, model, "--quantization", "snug", *flags) as client:
            completion = client.with_options(timeout=None).completions.create(
                model=model, prompt=prompts, temperature=0, max_tokens=_MAX_ANSWER_TOKENS, stop=["Question:", "\n\n"]
            )
        scores = [is_right(choice.text, examples[choice.index]["answer"]) for choice in completion.choices]
        file.write_text(json.dumps(scores))
    return json.loads(file.read_bytes())


def paired_difference(scores: list[bool], baseline: list[bool]) -> str:
    """In percentage points, with a 95% interval."""
    differences = [100 * (ours - theirs) for ours, theirs in zip(scores, baseline, strict=True)]
    standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
    return f"{statistics.mean(differences):+.1f} ± {_Z_95 * standard_error:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the scores and the servers' logs")
    parser.add_argument("questions", type=Path, help="GSM8K's test.jsonl, or some of its lines")
    parser.add_argument("--model", type=checkpoint, default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--compressed", type=checkpoint, nargs="*", default=[], help="outputs of snug compress")
    args = parser.parse_args()
    resume(args.folder, "*/scores.json", {"questions": args.questions.resolve(), "model": args.model})
    with args.questions.open(encoding="utf-8-sig") as lines:
        examples = [json.loads(line) for line in lines if line.strip()]

    servers = {"bf16": (args.model, _UNROUNDED), "flag": (args.model, ())}
    servers |= {f"compressed-{Path(model).name}": (model, ()) for model in args.compressed}
    baseline: list[bool] = []
    for name, (model, flags) in servers.items():
        scores = scores_of(args.folder / name, model, flags, examples)
        baseline = baseline or scores
        print(f"{name:24} {statistics.mean(scores):.1%}   {paired_difference(scores, baseline)} points", flush=True)


if __name__ == "__main__":
    main()
