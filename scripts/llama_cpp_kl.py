"""KL of the benchmark's llama.cpp from a reference that `snug eval --reference FILE` wrote, on that file's samples."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

import llama_cpp_peer as peer
from cpu_benchmark import MODEL
from engine_ext.cli.eval.measures import Predictions, compare, interval
from engine_ext.cli.eval.reference import read_reference

_NUM_TOP_TOKENS = 256


def predictions_of(logits: np.ndarray, sample: list[int]) -> Predictions:
    logprobs = torch.from_numpy(logits[:-1]).log_softmax(-1)
    listed = torch.cat([torch.tensor(sample[1:])[:, None], logprobs.topk(_NUM_TOP_TOKENS).indices], 1)
    return Predictions(listed.numpy(), logprobs.gather(1, listed).numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--model", default=MODEL)
    args = parser.parse_args()
    reference = read_reference(args.reference)
    samples = reference.inputs.samples
    with peer.start(peer.converted(args.model), max(map(len, samples)), flash_attention=True) as engine:
        predictions = [predictions_of(engine.logits_of(sample), sample) for sample in samples]
    measures = compare(reference.outputs.predictions, predictions)
    print(json.dumps({name: interval(estimates) for name, estimates in measures.items()}, indent=2))


if __name__ == "__main__":
    main()
