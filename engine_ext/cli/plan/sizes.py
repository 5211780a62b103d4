"""The bytes that a model's weights take, as the checkpoint has them and with INT4 experts."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from engine_ext.cli.plan.architectures import Matrix, Model
from quant_methods.formats import source_of
from quant_methods.kept_layer import is_in_layer, kept_layer

_WHOLE_AXIS = 0  # As the rows or the columns that share a scale, this means all of them.


class Format(NamedTuple):
    """How a matrix is stored."""

    bits: int
    scale_bytes: int = 0
    rows_per_scale: int = _WHOLE_AXIS
    columns_per_scale: int = _WHOLE_AXIS

    def num_bytes(self, rows: int, columns: int) -> int:
        num_scales = _num_scales(rows, self.rows_per_scale) * _num_scales(columns, self.columns_per_scale)
        return rows * columns * self.bits // 8 + num_scales * self.scale_bytes


def _num_scales(size: int, per_scale: int) -> int:
    return math.ceil(size / per_scale) if per_scale else 1


_16_BITS = Format(bits=16)


def _int4(group_size: int) -> Format:
    return Format(bits=4, scale_bytes=2, rows_per_scale=1, columns_per_scale=group_size)


def _fp8(rows_per_scale: int = _WHOLE_AXIS, columns_per_scale: int = _WHOLE_AXIS) -> Format:
    return Format(bits=8, scale_bytes=4, rows_per_scale=rows_per_scale, columns_per_scale=columns_per_scale)


def _matches(name: str, targets: Iterable[str]) -> bool:
    """Matches a layer as compressed-tensors does: by a pattern, by its name or by its class."""
    for target in targets:
        if target.startswith("re:"):
            if re.match(target.removeprefix("re:"), name):
                return True
        elif target in (name, "Linear"):
            return True
    return False


def _format_in_fp8_checkpoint(quantization: Mapping[str, Any], name: str) -> Format:
    left_out = quantization.get("ignored_layers") or quantization.get("modules_to_not_convert") or ()
    rows_per_scale, columns_per_scale = quantization.get("weight_block_size") or (_WHOLE_AXIS, _WHOLE_AXIS)
    all_experts, _, _ = name.rpartition(".0.")  # A layer's experts may be left out by one name, "...mlp.experts".
    if name in left_out or all_experts in left_out:
        return _16_BITS
    return _fp8(rows_per_scale, columns_per_scale)


def _format_in_compressed_tensors(quantization: Mapping[str, Any], name: str) -> Format:
    if _matches(name, quantization.get("ignore") or ()):
        return _16_BITS
    # A name or a pattern outranks a class, so the groups that target a class come last.
    groups = sorted(quantization["config_groups"].values(), key=lambda group: "Linear" in group["targets"])
    scheme = next((group["weights"] for group in groups if _matches(name, group["targets"])), None)
    if scheme is None:
        return _16_BITS
    if scheme["num_bits"] == 4:
        return _int4(scheme["group_size"])
    if scheme.get("block_structure"):
        rows_per_scale, columns_per_scale = scheme["block_structure"]
        return _fp8(rows_per_scale, columns_per_scale)
    if scheme["strategy"] == "channel":
        return _fp8(rows_per_scale=1)
    return _fp8()


def _stored_format(quantization: Mapping[str, Any] | None, matrix: Matrix) -> Format:
    if quantization is None or matrix.role == "unquantized":
        return _16_BITS
    if quantization["quant_method"] == "fp8":
        return _format_in_fp8_checkpoint(quantization, matrix.name)
    return _format_in_compressed_tensors(quantization, matrix.name)


def checked_quantization(config: Mapping[str, Any], model: Model) -> Mapping[str, Any] | None:
    """The checkpoint's quantization config. It refuses one under which the sizes would be a guess."""
    quantization = config.get("quantization_config") or config.get("compression_config")
    if quantization is None:
        return None
    try:
        if source_of(quantization).kind == "other":
            raise ValueError(
                f"It cannot account for this {quantization.get('quant_method')} checkpoint, only for 16 bits, dynamic "
                "FP8 and compressed-tensors INT4. On a GPU, snug still gives it the cache and the guard."
            )
        _require_every_group_matched(quantization, model)
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"The quantization_config is malformed ({error!r}); mend config.json.") from error
    return quantization


def _require_every_group_matched(quantization: Mapping[str, Any], model: Model) -> None:
    quantized = [matrix.name for matrix in model.matrices if _stored_format(quantization, matrix) != _16_BITS]
    for group in quantization.get("config_groups", {}).values():
        if group.get("weights") and not any(_matches(name, group["targets"]) for name in quantized):
            raise ValueError(
                f"It cannot tell which layers the quantization targets {group['targets']} mean; "
                "snug's start-up message gives the sizes."
            )


def _num_shards(matrix: Matrix, num_ranks: int) -> int:
    if matrix.split is None:
        return 1
    if matrix.num_heads is None:
        return num_ranks
    return min(num_ranks, matrix.num_heads)


def _shard_shape(matrix: Matrix, num_ranks: int) -> tuple[int, int]:
    num_shards = _num_shards(matrix, num_ranks)
    if matrix.split == "rows":
        return matrix.rows // num_shards, matrix.columns
    return matrix.rows, matrix.columns // num_shards


class WeightSizes(NamedTuple):
    """The sizes of a model's weights."""

    model: Model
    quantization: Mapping[str, Any] | None
    group_size: int | None = None  # If it is set, the experts become INT4, as `--quantization snug` makes them.

    def _format_of(self, matrix: Matrix) -> Format:
        stored = _stored_format(self.quantization, matrix)
        if self.group_size and self._can_be_rounded(matrix) and not self._is_kept(matrix):
            return _int4(self.group_size)
        return stored

    def _can_be_rounded(self, matrix: Matrix) -> bool:
        """Experts that a quantized checkpoint's author left in a wider format stay so."""
        if matrix.role != "expert":
            return False
        kind = source_of(self.quantization).kind
        return kind == "unquantized" or (kind == "fp8" and _stored_format(self.quantization, matrix) != _16_BITS)

    def _is_kept(self, matrix: Matrix) -> bool:
        return is_in_layer(matrix.name, kept_layer(self.model.num_layers))

    def kept_layers(self) -> list[int]:
        """The layers whose experts are not INT4, in a model where others' are."""
        experts = [matrix for matrix in self.model.matrices if matrix.role == "expert"]
        wide = [matrix for matrix in experts if self._format_of(matrix).bits != 4]
        if len(wide) == len(experts):
            return []
        layers = range(self.model.num_layers)
        return [index for index in layers if any(is_in_layer(matrix.name, index) for matrix in wide)]

    def in_all(self) -> int:
        """The bytes of the whole model, with its drafter."""
        total = 0
        for matrix in self.model.matrices + self.model.drafter_matrices:
            total += matrix.copies * self._format_of(matrix).num_bytes(matrix.rows, matrix.columns)
        return total

    def on_a_rank(self, num_ranks: int) -> int:
        """The bytes that one rank holds, without the drafter."""
        total = 0
        for matrix in self.model.matrices:
            rows, columns = _shard_shape(matrix, num_ranks)
            held_as = _16_BITS if matrix.role == "widened" else self._format_of(matrix)
            total += matrix.copies * held_as.num_bytes(rows, columns)
            if matrix.role == "absorbed" and held_as != _16_BITS:
                total += _16_BITS.num_bytes(rows, columns)
        return total

    def divides(self, num_ranks: int) -> bool:
        """Whether every rank gets whole heads, whole INT4 groups and whole FP8 blocks."""
        if self.model.num_heads % num_ranks != 0:
            return False
        # Key heads are either divided among the ranks, or each repeated on equally many.
        num_kv_heads = self.model.num_kv_heads
        if num_kv_heads is not None and num_kv_heads % num_ranks != 0 and num_ranks % num_kv_heads != 0:
            return False
        return all(self._matrix_divides(matrix, num_ranks) for matrix in self.model.matrices)

    def _matrix_divides(self, matrix: Matrix, num_ranks: int) -> bool:
        matrix_format = self._format_of(matrix)
        rows, columns = _shard_shape(matrix, num_ranks)
        if matrix_format.bits == 4 and columns % matrix_format.columns_per_scale != 0:
            return False
        if num_ranks == 1 or matrix.split is None or matrix.role == "unquantized":
            return True

        if matrix.split == "rows":
            full_size = matrix.rows
            shard_size = rows
            size_per_scale = matrix_format.rows_per_scale
        else:
            full_size = matrix.columns
            shard_size = columns
            size_per_scale = matrix_format.columns_per_scale
        if full_size % _num_shards(matrix, num_ranks) != 0:
            return False
        if matrix.role == "expert":  # vLLM cuts the experts' FP8 blocks finer where it must.
            return True
        return not size_per_scale or shard_size % size_per_scale == 0
