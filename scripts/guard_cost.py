"""What the guard costs: its share of a step, its effect on throughput and p95, its host time, and its reads."""

import argparse
import json
import os

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # An engine in a process of its own gets huge pages by default.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("share", "interleaved", "host", "load", "reads"))
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 16])
    parser.add_argument("--context", type=int, help="tokens in a request (default: 512, and 131072 for host and load)")
    parser.add_argument("--block-size", type=int, default=16, help="for host and load")
    parser.add_argument("--steps", type=int, default=256, help="of decode, for each batch")
    arguments = parser.parse_args()
    if arguments.what == "host":
        from guard_costs import host

        result = host.measure(arguments.context or 131072, arguments.block_size, arguments.steps)
    elif arguments.what == "load":
        from guard_costs import load

        result = load.measure(arguments.context or 131072, arguments.block_size)
    elif arguments.what == "reads":
        from guard_costs import reads

        result = reads.measure([arguments.context] if arguments.context else [2048, 8192, 131072])
    else:
        from guard_costs import engine

        measure = engine.share if arguments.what == "share" else engine.interleaved
        result = measure(arguments.model, arguments.batches, arguments.context or 512, arguments.steps)
    print(json.dumps(result, indent=2, ensure_ascii=False))


if __name__ == "__main__":
    main()
