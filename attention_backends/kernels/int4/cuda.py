"""The 4-bit cache in Triton. Each function is as the reference's, and reads no length from the device."""

import torch

from attention_backends.kernels.batch import Batch
from attention_backends.kernels.gqa import cuda as gqa
from attention_backends.kernels.int4.cuda_attend import attend_int4_kernel
from attention_backends.kernels.int4.cuda_write import pack_kernel, rotate_kernel, write_recent_kernel
from attention_backends.kernels.int4.layout import Caches, RowShape, codes_and_scales
from attention_backends.kernels.mla import cuda as mla
from attention_backends.kernels.triton_attention import launch
from attention_backends.kernels.triton_attention.arguments import cache_of, heads_of
from attention_backends.kernels.triton_attention.launch import Tile
from quant_methods.kernels.tuning.tiles import Gpu, Tiers, tiers_for

MLA_SHAPE = RowShape(mla.LATENT_SIZE, mla.ROPE_SIZE)


def supports(shape: RowShape) -> bool:
    return shape in (RowShape(64), RowShape(128), RowShape(256), MLA_SHAPE)


def shape_name(shape: RowShape, group: int) -> str:
    """The shape's key in the tuning tables."""
    return "int4 " + (mla.shape_name(group) if shape.rope_size else gqa.shape_name(shape.head_size, group))


def tiles(gpu: Gpu, shape: RowShape, group: int) -> Tiers[Tile]:
    """The tile to use, by the number of rows that a request has under each key head."""
    kernel = "mla" if shape.rope_size else "gqa" if shape.head_size <= 128 else "wide gqa"
    return tiers_for(gpu, Tile, shape_name(shape, group), f"int4 {kernel}")


def _warps_for(shape: RowShape) -> int:
    return max(shape.head_size // 128, 1)


def _rotate(source: torch.Tensor, target: torch.Tensor) -> None:
    num_tokens, num_heads, size = source.shape
    rotate_kernel[num_tokens, num_heads](heads_of(source), heads_of(target), SIZE=size, num_warps=1)


def write_recent(caches: Caches, first: torch.Tensor, second: torch.Tensor, slots: torch.Tensor) -> None:
    _, kv_heads, block_size, _ = caches.recent.shape
    num_tokens = min(len(slots), len(first))  # Either may be padded.
    write_recent_kernel[num_tokens, kv_heads](
        cache_of(caches.recent),
        heads_of(first),
        heads_of(second),
        slots,
        BLOCK_SIZE=block_size,
        HEAD_SIZE=caches.shape.head_size,
        ROPE_SIZE=caches.shape.rope_size,
        num_warps=1,
    )


def pack(caches: Caches, recent_batch: Batch, slots: torch.Tensor) -> None:
    codes, _ = codes_and_scales(caches.packed)
    _, kv_heads, block_size, _ = codes.shape
    pack_kernel[len(slots), kv_heads](
        cache_of(codes),
        cache_of(caches.recent),
        slots,
        recent_batch.query_start_loc,
        recent_batch.seq_lens,
        recent_batch.block_table,
        recent_batch.block_table.stride(0),
        len(recent_batch.seq_lens),
        BLOCK_SIZE=block_size,
        RECENT_BLOCK_SIZE=caches.recent.shape[2],
        HEAD_SIZE=caches.shape.head_size,
        ROPE_SIZE=caches.shape.rope_size,
        num_warps=_warps_for(caches.shape),
    )


def attend(
    query: torch.Tensor,
    query_rope: torch.Tensor | None,
    caches: Caches,
    batch: Batch,
    recent_table: torch.Tensor,
    out: torch.Tensor,
    scale: float,
    max_decode_len: int,
    max_query_len: int,
    tiers: Tiers[Tile],
) -> None:
    """The last three are as for GQA's FP8 kernel."""
    if query_rope is not None:
        rotated_query = torch.empty_like(out)
        _rotate(query, rotated_query)
        query = rotated_query
    codes, _ = codes_and_scales(caches.packed)
    group = query.shape[1] // codes.shape[1]
    for tile, query_lens in launch.tiles_by_query_len(tiers, group, max_decode_len, max_query_len):
        launch.run(
            attend_int4_kernel,
            query,
            query_rope,
            codes,
            batch,
            out,
            tile,
            query_lens,
            packed=cache_of(codes.view(torch.int8)),
            recent=cache_of(caches.recent),
            softmax_scale=scale,
            recent_table_ptr=recent_table,
            recent_table_stride=recent_table.stride(0),
        )
    _rotate(out, out)
