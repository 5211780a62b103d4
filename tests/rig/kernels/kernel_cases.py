"""Cases that between them use every tile in a GPU's tables. They need only torch and Triton."""

import itertools

import torch

from attention_backends.kernels.gqa import cuda as gqa
from attention_backends.kernels.mla import cuda as mla
from quant_methods.kernels.experts import cuda as experts
from quant_methods.kernels.tuning.tiles import Tiers

from rig.kernels.attention_cases import (
    AttentionCase,
    AttentionShape,
    WriteCase,
    empty_cache,
    random_attention,
    random_write,
)
from rig.kernels.checksum_cases import ChecksumsCase
from rig.kernels.expert_cases import ExpertsCase, Weights, random_experts
from rig.kernels.handoff_cases import CONVERSIONS, ConversionCase, HeadChecksumsCase
from rig.kernels.shapes import ATTENTION, EXPERTS
from rig.kernels.tag_cases import FAULTS, GEOMETRIES, TagsCase

_WIDE = AttentionShape(16, 2, 256)
_ATTENTION = [*ATTENTION.values(), AttentionShape(128), _WIDE]
_SIZES = {128: (128, 64, 80, 32), 256: (256, 192), mla.LATENT: (mla.LATENT,)}  # Those that share their tiles.


def _tilings(gpu):
    return dict.fromkeys(tiling for shape in EXPERTS.values() for tiling in experts.tilings(gpu, shape.name).tiles)


def _tiles(gpu):
    return dict.fromkeys((shape.size, tile) for shape in _ATTENTION for tile in shape.tiles(gpu).tiles)


def random_expert_cases(gpu, device, repeats):
    for seed, (tiling, _) in enumerate(itertools.product(_tilings(gpu), range(repeats))):
        yield f"experts, seed {seed}, {tiling}", random_experts(seed, device, tiling)


def random_attention_cases(gpu, device, repeats):
    for seed, ((largest, tile), repeat) in enumerate(itertools.product(_tiles(gpu), range(repeats))):
        size = _SIZES[largest][repeat % len(_SIZES[largest])]
        yield f"attention of size {size}, seed {seed}, {tile}", random_attention(seed, device, size, tile)
    shape = AttentionShape(8, 2, 64)
    cache = empty_cache(shape, 60, device)
    yield "prefill beside decode", AttentionCase(shape, cache, [1, 40, 1, 2], 200, gqa.tiles(gpu, 64, 4), padding=1)
    far = empty_cache(shape, 30, device, apart=20000)
    yield "blocks past 2^31", AttentionCase(shape, far, [1, 1], 240, gqa.tiles(gpu, 64, 4))
    yield "cache write past 2^31", WriteCase(shape, far, 30, torch.bfloat16)
    for seed, size in enumerate((64, 80, 128, mla.LATENT)):
        yield f"cache write of size {size}", random_write(seed, device, size)


def random_guard_cases(device, every=1):
    for seed, (geometry, fault) in enumerate(list(itertools.product(GEOMETRIES, FAULTS))[::every]):
        yield f"guard, {fault}, {geometry}", TagsCase(seed, device, geometry, fault)
    yield "guard, several tiles", TagsCase(0, device, GEOMETRIES[0], "stamp", 1300)
    for seed in range(0, 6, min(every, 3)):
        yield f"checksums, seed {seed}", ChecksumsCase(seed, device)
    for seed, conversion in enumerate(CONVERSIONS):
        yield f"conversion, {conversion}", ConversionCase(seed, device, conversion)
    yield "head checksums", HeadChecksumsCase(0, device)


def build_case(shape, tile, dtype=torch.bfloat16):
    """A full-size case on the meta device, which serves to compile."""
    if isinstance(shape, AttentionShape):
        return AttentionCase(shape, empty_cache(shape, 64, "meta"), [1] * 4, 256, Tiers.only(tile), dtype)
    weights = Weights(shape, dtype, "meta", local=1)  # Laying out each would take seconds.
    weights.panels = [part._make(tensor.expand(shape.experts, -1, -1) for tensor in part) for part in weights.panels]
    return ExpertsCase(weights, 16, tile)


def build_cases(gpu):
    for shape in EXPERTS.values():
        for tiling in experts.tilings(gpu, shape.name).tiles:
            yield f"{shape.name}, {tiling}", build_case(shape, tiling)
    for shape in _ATTENTION:
        for tile in shape.tiles(gpu).tiles:
            yield f"{shape.name}, {tile}", build_case(shape, tile)
        yield f"{shape.name}, write", WriteCase(shape, empty_cache(shape, 64, "meta"), 16, torch.bfloat16)
    for geometry in GEOMETRIES:
        yield f"guard, {geometry}", TagsCase(0, "meta", geometry, "none")
    yield "checksums", ChecksumsCase(0, "meta")
    for conversion in CONVERSIONS:
        yield f"conversion, {conversion}", ConversionCase(0, "meta", conversion)
    yield "head checksums", HeadChecksumsCase(0, "meta")


def verify(name, case):
    case.fill()
    case.launch()
    try:
        case.check()
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from error
