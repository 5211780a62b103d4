"""The tensor parallel sizes at which every rank gets whole heads, whole INT4 groups and whole FP8 blocks."""

from vllm.model_executor.layers.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear

from engine_ext.cli.plan.stages import Stage
from engine_ext.cli.plan.weights import expert_layers, int4_group_size
from quant_methods.experts.int4 import Int4Experts
from quant_methods.options import CHOICES

_TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16, 32, 64)

# Each valid size, with the group sizes that suit it. A model without INT4 experts has no group sizes.
Splits = dict[int, list[int]]


def valid_splits(whole: Stage, keeps_experts_whole: bool) -> Splits:
    """`whole` is the model on one rank."""
    int4_layers = [layer for layer in expert_layers(whole.model) if int4_group_size(layer)]
    splits: Splits = {}
    for num_ranks in _TENSOR_PARALLEL_SIZES:
        if not (_heads_divide(whole, num_ranks) and _blocks_divide(whole, num_ranks)):
            continue
        if not int4_layers:
            splits[num_ranks] = []
            continue
        method = int4_layers[0].quant_method
        is_rounded = isinstance(method, Int4Experts) and method.packed_source is None
        moe = int4_layers[0].moe_config
        num_shares = 1 if keeps_experts_whole else num_ranks
        group_sizes = [
            size
            for size in (CHOICES["group_size"] if is_rounded else [method.group_size])
            if moe.hidden_dim % size == 0 and moe.intermediate_size_per_partition % (size * num_shares) == 0
        ]
        if group_sizes:
            splits[num_ranks] = group_sizes
    return splits


def _heads_divide(whole: Stage, num_ranks: int) -> bool:
    """Key heads are either divided among the ranks, or each repeated on equally many."""
    model = whole.model_config
    if model.model_arch_config.total_num_attention_heads % num_ranks:
        return False
    num_key_heads = model.get_total_num_kv_heads()
    return model.use_mla or num_key_heads % num_ranks == 0 or num_ranks % num_key_heads == 0


def _blocks_divide(whole: Stage, num_ranks: int) -> bool:
    """Of linear layers. vLLM cuts the experts' FP8 blocks finer where it must."""
    for layer in whole.model.modules():
        block = vars(layer).get("weight_block_size")
        if not block or num_ranks == 1 or vars(layer).get("disable_tp"):
            continue
        block_rows, block_columns = block
        if isinstance(layer, RowParallelLinear) and layer.input_size % (block_columns * num_ranks):
            return False
        is_split_by_rows = isinstance(layer, ColumnParallelLinear) and not isinstance(layer, QKVParallelLinear)
        part_rows = vars(layer)["output_partition_sizes"] if is_split_by_rows else ()
        if any(rows % (block_rows * num_ranks) for rows in part_rows):
            return False
    return True
