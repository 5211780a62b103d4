"""Runs the tests' state machines for long: sound traffic with no false alarm, and injected faults with no miss."""

import argparse
import itertools
import json
import os
import sys
from collections import Counter

os.environ.update(VLLM_LOGGING_LEVEL="CRITICAL", OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="of sound traffic")
    parser.add_argument("--faults", type=int, default=10_000, help="that made a request read a wrong slot")
    parser.add_argument("--seed", type=int, default=0, help="with PYTHONHASHSEED set, it repeats a run")
    parser.add_argument("--layout", help="of the cache groups, such as full+recent (default: all in turn)")
    arguments = parser.parse_args()
    from rig.simulation.machine import FaultyTraffic, SoundTraffic, explore

    fixed = [("layout", arguments.layout)] if arguments.layout else []
    results, seeds = {}, itertools.count(arguments.seed << 20)
    for machine, goal in ((SoundTraffic, "steps"), (FaultyTraffic, "faults")):
        results[machine.__name__] = totals = Counter[str]()
        while totals[goal] < getattr(arguments, goal):
            # It raises at a false alarm or a miss. Given more examples, hypothesis would vary the same few.
            totals.update(explore(machine, next(seeds), examples=10, fixed=fixed))
            print(f"{totals[goal]:,} {goal}", file=sys.stderr)
    print(json.dumps(results, indent=2, sort_keys=True))


if __name__ == "__main__":
    main()
