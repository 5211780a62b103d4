"""Sparse MLA's indexer, which picks the positions that each token attends to.

A cache is uint8 [blocks, block size, key size + 4]. As on CUDA, a block holds all its FP8 keys and then their float32
scales, which are powers of two.
"""

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.e4m3 import FP8_MAX

_SCORES = 1 << 24  # At a time, over tokens, heads and positions.


def _parts(cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    _, block_size, row = cache.shape
    codes, scales = cache.flatten(1).tensor_split([block_size * (row - 4)], 1)
    return codes.unflatten(1, (block_size, -1)), scales.view(torch.float32)


def write(cache: torch.Tensor, keys: torch.Tensor, slots: torch.Tensor) -> None:
    """A negative slot is padding."""
    (codes, scales), real = _parts(cache), (slots >= 0) & (slots < cache.shape[0] * cache.shape[1])
    keys, at = keys[real].float().nan_to_num(0.0), (slots[real] // cache.shape[1], slots[real] % cache.shape[1])
    scales[at] = scale = (keys.abs().amax(1).clamp(min=1e-4) / FP8_MAX).log2().ceil().exp2()
    codes[at] = (keys / scale[:, None]).to(torch.float8_e4m3fn).view(torch.uint8)


def choose(query: torch.Tensor, weights: torch.Tensor, cache: torch.Tensor, batch: Batch, chosen: torch.Tensor) -> None:
    """Fills each token's row of `chosen` with its best positions, and then -1.

    query is [tokens, heads, key size]. A position's score is the weighted sum of the heads' positive products.
    """
    (codes, scales), starts, most = _parts(cache), batch.query_start_loc.tolist(), chosen.shape[1]
    for request, length in enumerate(batch.seq_lens.tolist()):
        tokens, positions = torch.arange(starts[request], starts[request + 1]), torch.arange(max(length, most))
        if length > most:
            # A wild entry is for the guard to report.
            blocks = batch.block_table[request, : -(-length // cache.shape[1])].clamp(0, len(cache) - 1)
            keys = codes[blocks].view(torch.float8_e4m3fn).float() * scales[blocks][..., None]
        for some in tokens.split(max(_SCORES // (query.shape[1] * len(positions)), 1)):
            own, best = (length - starts[request + 1] + some)[:, None], positions
            if length > most:
                products = query[some].float() @ keys.flatten(0, 1)[:length].T
                scores = (weights[some, None].float() @ products.relu_())[:, 0].nan_to_num_()
                best = scores.masked_fill_(positions > own, -torch.inf).topk(most).indices
            chosen[some] = torch.where(best <= own, best, -1).to(chosen.dtype)
