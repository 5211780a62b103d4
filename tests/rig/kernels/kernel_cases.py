"""Cases that between them use every tile in a GPU's tables. They need only torch and Triton."""

import itertools

import torch

from attention_backends.kernels.int4.layout import RowShape
from attention_backends.kernels.mla import cuda as mla
from engine_ext.tuning.builds import build_case
from engine_ext.tuning.cases.attention import AttentionCase, AttentionShape, WriteCase, empty_cache
from engine_ext.tuning.cases.int4 import Int4Shape, int4_case
from quant_methods.kernels.experts import cuda as experts

from rig.kernels.attention_cases import random_attention, random_write
from rig.kernels.checksum_cases import ChecksumsCase
from rig.kernels.expert_cases import FORMS, random_experts
from rig.kernels.handoff_cases import CONVERSIONS, ConversionCase, HeadChecksumsCase
from rig.kernels.int4_cases import random_int4
from rig.kernels.key_cases import KEY_SHAPES, KeysCase
from rig.kernels.shapes import ATTENTION, EXPERTS, INT4_ATTENTION, OTHER_EXPERTS, WITH_SINKS
from rig.kernels.tag_cases import FAULTS, GEOMETRIES, TagsCase

# The models' shapes, MLA with all its heads on one rank, and GQA with wide heads.
_ATTENTION_SHAPES = [*ATTENTION.values(), AttentionShape(128), AttentionShape(16, 2, 256)]
# For the head size of each of those shapes, the head sizes that use the same tiles.
_HEAD_SIZES_LIKE = {128: (128, 64, 80, 32), 256: (256, 192), mla.LATENT_SIZE: (mla.LATENT_SIZE,)}
_INT4_SHAPES = [*INT4_ATTENTION.values(), Int4Shape(16, 8, RowShape(64)), Int4Shape(16, 2, RowShape(256))]


def _expert_tilings(gpu):
    """Each distinct one, in the tables' order."""
    tilings = []
    for shape in EXPERTS.values():
        tilings += experts.tilings(gpu, shape.name).tiles
    return list(dict.fromkeys(tilings))


def _attention_tiles(gpu):
    """Each distinct pair of a head size and a tile, in the tables' order."""
    pairs = []
    for shape in _ATTENTION_SHAPES:
        pairs += [(shape.size, tile) for tile in shape.tiles(gpu).tiles]
    return list(dict.fromkeys(pairs))


def random_expert_cases(gpu, device, repeats):
    seeds = itertools.count()
    for tiling in _expert_tilings(gpu):
        for _ in range(repeats):
            seed = next(seeds)
            yield f"experts, seed {seed}, {tiling}", random_experts(seed, device, tiling)
    for name, form in FORMS.items():
        for tiling in _expert_tilings(gpu)[:2]:  # One for few tokens, and one for many.
            yield f"{name} experts, {tiling}", random_experts(next(seeds), device, tiling, form)


def random_attention_cases(gpu, device, repeats):
    seeds = itertools.count()
    for table_head_size, tile in _attention_tiles(gpu):
        head_sizes = itertools.cycle(_HEAD_SIZES_LIKE[table_head_size])
        for head_size in itertools.islice(head_sizes, repeats):
            seed = next(seeds)
            yield f"attention of size {head_size}, seed {seed}, {tile}", random_attention(seed, device, head_size, tile)

    shape = AttentionShape(8, 2, 64)
    tiers = shape.tiles(gpu)
    cache = empty_cache(shape, 60, device)
    yield "prefill beside decode", AttentionCase(shape, cache, [1, 40, 1, 2], 200, tiers, padding=1)
    far_cache = empty_cache(shape, 30, device, num_layers=20000)
    yield "blocks past 2^31", AttentionCase(shape, far_cache, [1, 1], 240, tiers)
    yield "cache write past 2^31", WriteCase(shape, far_cache, 30, torch.bfloat16)
    for seed, head_size in enumerate((64, 80, 128, mla.LATENT_SIZE)):
        yield f"cache write of size {head_size}", random_write(seed, device, head_size)
    for key_shape in KEY_SHAPES:
        yield f"key transform, {key_shape}", KeysCase(device, *key_shape)


def random_int4_cases(gpu, device, repeats):
    seeds = itertools.count()
    for shape in _INT4_SHAPES:
        for tile in shape.tiles(gpu).tiles:
            for seed in itertools.islice(seeds, repeats):
                yield f"4-bit attention, {shape.row}, seed {seed}, {tile}", random_int4(seed, device, shape.row, tile)

    shape = Int4Shape(8, 2, RowShape(64))
    yield "4-bit prefill beside decode", int4_case(shape, [1, 40, 1, 2], 200, shape.tiles(gpu), device)
    yield "4-bit blocks past 2^31", int4_case(shape, [1, 1], 200, shape.tiles(gpu), device, num_layers=10000)


def random_guard_cases(device, every=1):
    """Those of the guard and of a handoff. With `every` above 1, only a sample of the guard's."""
    geometries_and_faults = list(itertools.product(GEOMETRIES, FAULTS))
    for seed, (geometry, fault) in enumerate(geometries_and_faults[::every]):
        yield f"guard, {fault}, {geometry}", TagsCase(seed, device, geometry, fault)
    yield "guard, several tiles", TagsCase(0, device, GEOMETRIES[0], "stamp", 1300)
    for seed in range(0, 6, min(every, 3)):
        yield f"checksums, seed {seed}", ChecksumsCase(seed, device)
    for seed, conversion in enumerate(CONVERSIONS):
        yield f"conversion, {conversion}", ConversionCase(seed, device, conversion)
    yield "head checksums", HeadChecksumsCase(0, device)


def build_cases(gpu):
    """A named case on the meta device for every kernel, with each tile in the GPU's tables."""
    for shape in EXPERTS.values():
        for tiling in experts.tilings(gpu, shape.name).tiles:
            yield f"{shape.name}, {tiling}", build_case(shape, tiling)
    for name in ("gpt-oss", "gemma", "nemotron"):
        tilings = experts.tilings(gpu, OTHER_EXPERTS.name).tiles
        activation, has_biases = FORMS[name]
        shape = OTHER_EXPERTS._replace(activation=activation, has_biases=has_biases)
        for tiling in (tilings[0], tilings[-1]):
            yield f"{name} experts, {tiling}", build_case(shape, tiling)
    for tile in WITH_SINKS.tiles(gpu).tiles:
        case = build_case(WITH_SINKS, tile)
        case.sinks = torch.empty(WITH_SINKS.heads, dtype=torch.bfloat16, device="meta")
        yield f"{WITH_SINKS.name} and sinks, {tile}", case
    for shape in _ATTENTION_SHAPES:
        for tile in shape.tiles(gpu).tiles:
            yield f"{shape.name}, {tile}", build_case(shape, tile)
        yield f"{shape.name}, write", WriteCase(shape, empty_cache(shape, 64, "meta"), 16, torch.bfloat16)
    for shape in _INT4_SHAPES:
        for tile in shape.tiles(gpu).tiles:
            yield f"{shape.name}, {tile}", build_case(shape, tile)
    for key_shape in KEY_SHAPES:
        yield f"key transform, {key_shape}", KeysCase("meta", *key_shape)
    for geometry in GEOMETRIES:
        yield f"guard, {geometry}", TagsCase(0, "meta", geometry, "none")
    yield "checksums", ChecksumsCase(0, "meta")
    for conversion in CONVERSIONS:
        yield f"conversion, {conversion}", ConversionCase(0, "meta", conversion)
    yield "head checksums", HeadChecksumsCase(0, "meta")


def verify(name, case):
    """Runs a case, and puts its name in any failure."""
    case.fill()
    case.launch()
    try:
        case.check()
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from error
