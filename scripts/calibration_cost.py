"""Decode speed with the key transform and without, in two engines that take the same steps in turn."""

import argparse
import json
import os

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # An engine in a process of its own gets huge pages by default.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", nargs="?", default="auto", help="a file from snug calibrate (default: the fit)")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--context", type=int, default=512, help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    from guard_costs.engine import interleaved  # Imported late, so that --help does not wait for vLLM.

    results = interleaved(args.model, args.batches, args.context, args.steps, "calibration", args.calibration)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
