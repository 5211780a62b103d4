"""The 4-bit cache beside FP8, and beside llama.cpp's q4_0 cache. `snug eval` measures the rest.

python scripts/int4_cache.py decode TEXT      # KL in decode, after a prefix hit
python scripts/int4_cache.py llama-cpp TEXT   # KL of llama.cpp's q4_0 cache
python scripts/int4_cache.py speed            # steps of decode, taken in turn; add --llama-cpp for that too
"""

import argparse
import json
import os
from pathlib import Path

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # An engine in a process of its own gets huge pages by default.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    measures = parser.add_subparsers(dest="measure", required=True)
    decode = measures.add_parser("decode")
    decode.add_argument("text", type=Path)
    decode.add_argument("--contexts", type=int, nargs="+", default=[512, 2048, 8192])
    llama_cpp = measures.add_parser("llama-cpp")
    llama_cpp.add_argument("text", type=Path)
    llama_cpp.add_argument("--context", type=int, default=2048)
    llama_cpp.add_argument("--samples", type=int, default=4)
    speed = measures.add_parser("speed")
    speed.add_argument("--context", type=int, default=5120)
    speed.add_argument("--cache-mib", type=int, default=640, help="each engine runs as many requests as this holds")
    speed.add_argument("--llama-cpp", action="store_true")
    args = parser.parse_args()

    from int4_costs import accuracy, decode_speed  # Imported late, so that --help does not wait for vLLM.

    if args.measure == "decode":
        results = accuracy.in_decode(args.model, args.text, args.contexts)
    elif args.measure == "llama-cpp":
        results = accuracy.of_llama_cpp(args.model, args.text, args.context, args.samples)
    else:
        results = decode_speed.compare(args.model, args.context, args.cache_mib << 20, args.llama_cpp)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
