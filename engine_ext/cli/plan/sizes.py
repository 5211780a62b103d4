"""The bytes that a model's weights take, as the checkpoint has them and with INT4 experts."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from engine_ext.cli.plan.architectures import Matrix, Model
from quant_methods.formats import source_of


class Format(NamedTuple):
    bits: int
    block: tuple[int, int] = (0, 0)  # The rows and columns that share a scale; 0 for all.
    scale_bytes: int = 0

    def nbytes(self, rows: int, columns: int) -> int:
        down, across = (-(-size // (step or size)) for size, step in zip((rows, columns), self.block, strict=True))
        return rows * columns * self.bits // 8 + down * across * self.scale_bytes


WIDE = Format(16)


def int4(group_size: int) -> Format:
    return Format(4, (1, group_size), 2)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    """As compressed-tensors matches a layer."""
    return any(re.match(p[3:], name) if p.startswith("re:") else p in (name, "Linear") for p in patterns)


def stored_format(quantization: Mapping[str, Any] | None, matrix: Matrix) -> Format:
    if quantization is None or matrix.role == "plain":
        return WIDE
    if quantization["quant_method"] == "fp8":
        skipped = quantization.get("ignored_layers") or quantization.get("modules_to_not_convert") or ()
        rows, columns = quantization.get("weight_block_size") or (0, 0)
        return (
            WIDE
            if matrix.name in skipped or matrix.name.rpartition(".0.")[0] in skipped
            else Format(8, (rows, columns), 4)
        )
    if _matches(matrix.name, quantization.get("ignore") or ()):
        return WIDE
    # A name or a pattern outranks a class.
    groups = sorted(quantization["config_groups"].values(), key=lambda group: "Linear" in group["targets"])
    weights = next((group["weights"] for group in groups if _matches(matrix.name, group["targets"])), None)
    if weights is None:
        return WIDE
    if weights["num_bits"] == 4:
        return int4(weights["group_size"])
    rows, columns = weights.get("block_structure") or (int(weights["strategy"] == "channel"), 0)
    return Format(8, (rows, columns), 4)


def quantization_of(config: Mapping[str, Any], model: Model) -> Mapping[str, Any] | None:
    """Refuses one whose sizes would be a guess."""
    quantization = config.get("quantization_config") or config.get("compression_config")
    if quantization is None:
        return None
    try:
        if source_of(quantization).kind == "other":
            raise ValueError(
                f"It cannot account for this {quantization.get('quant_method')} checkpoint, only for 16 bits, dynamic "
                "FP8 and compressed-tensors INT4. On a GPU, snug still gives it the cache and the guard."
            )
        names = [matrix.name for matrix in model.matrices if stored_format(quantization, matrix) != WIDE]
        for group in quantization.get("config_groups", {}).values():
            if group.get("weights") and not any(_matches(name, group["targets"]) for name in names):
                raise ValueError(
                    f"It cannot tell which layers the quantization targets {group['targets']} mean; "
                    "snug's start-up message gives the sizes."
                )
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"The quantization_config is malformed ({error!r}); mend config.json.") from error
    return quantization


def shard(matrix: Matrix, ranks: int) -> tuple[int, int]:
    parts = min(ranks, matrix.heads or ranks)
    if matrix.split == "rows":
        return matrix.rows // parts, matrix.columns
    return matrix.rows, matrix.columns // (parts if matrix.split else 1)


class Weights(NamedTuple):
    """With `group_size`, experts become INT4 as the flag makes them."""

    model: Model
    quantization: Mapping[str, Any] | None
    group_size: int | None = None

    def format_of(self, matrix: Matrix) -> Format:
        stored = stored_format(self.quantization, matrix)
        if self.group_size and matrix.role == "expert" and self._is_rounded(stored):
            return int4(self.group_size)
        return stored

    def _is_rounded(self, stored: Format) -> bool:
        """What a quantized checkpoint's author left in a wider format stays so."""
        kind = source_of(self.quantization).kind
        return kind == "unquantized" or (kind == "fp8" and stored != WIDE)

    def in_all(self) -> int:
        matrices = self.model.matrices + self.model.drafter
        return sum(matrix.copies * self.format_of(matrix).nbytes(matrix.rows, matrix.columns) for matrix in matrices)

    def on_a_rank(self, ranks: int) -> int:
        total = 0
        for matrix in self.model.matrices:
            own, size = WIDE if matrix.role == "widened" else self.format_of(matrix), shard(matrix, ranks)
            total += matrix.copies * own.nbytes(*size)
            total += WIDE.nbytes(*size) if matrix.role == "absorbed" and own != WIDE else 0
        return total

    def divides(self, ranks: int) -> bool:
        """Whether every rank gets whole heads, whole groups and whole blocks."""
        model = self.model
        if model.heads % ranks or (model.kv_heads and model.kv_heads % ranks and ranks % model.kv_heads):
            return False
        for matrix in model.matrices:
            own, (rows, columns) = self.format_of(matrix), shard(matrix, ranks)
            if own.bits == 4 and columns % own.block[1]:
                return False
            if ranks > 1 and matrix.split and matrix.role != "plain":
                whole, part, step = (
                    (matrix.rows, rows, own.block[0])
                    if matrix.split == "rows"
                    else (matrix.columns, columns, own.block[1])
                )
                # vLLM cuts the experts' FP8 blocks finer where it must.
                if whole % min(ranks, matrix.heads or ranks) or (matrix.role != "expert" and part % (step or 1)):
                    return False
        return True
