"""Routed experts that become INT4 as each layer finishes loading, or that are INT4 in the checkpoint."""

from abc import abstractmethod
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_modular_method import FusedMoEModularMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as wna16,
)
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.utils import replace_parameter

from quant_methods.experts.sharding import sharding_loader
from quant_methods.kernels.int4 import Int4, quantize
from quant_methods.options import CHOICES

KEEP_EXPERTS = """--additional-config '{"snug": {"experts": "keep"}}'"""

PackedAndScales = tuple[torch.Tensor, torch.Tensor]  # An `Int4`, or the same in a kernel's layout.


class Int4Experts(OnlineMoEMethodBase):
    """The loading and the rounding, which are the same on every device.

    vLLM calls `create_weights` as it builds the layer, and `process_weights_after_loading` once the layer's last tensor
    has arrived. The tensors come in one of three ways:

    - Unquantized: the base class creates them on the meta device, so they take memory only while the layer loads.
    - FP8: likewise, but the method given to `set_requantization_source` creates them, and widens them for the rounding.
    - INT4: the method given to `set_packed_source` creates them, and nothing is rounded.

    A subclass lays the INT4 weights out for its kernel in `install`, and runs that kernel in `apply`.
    """

    kernel_name: str

    def __init__(self, moe: FusedMoEConfig, group_size: int) -> None:
        # One subclass also inherits vLLM's own INT4 method, whose constructor refuses all but ROCm, so this skips it.
        OnlineMoEMethodBase.__init__(self, moe)
        self.group_size = group_size
        self.packed_source: FusedMoEMethodBase | None = None
        self.source_bytes = 0  # The weights before they were rounded.
        self.held_bytes = 0  # The weights and scales as the kernel holds them.

    def is_same_as_stock(self) -> bool:
        """Whether an INT4 checkpoint's own method would do all that this one does, and so should serve instead."""
        return False

    def set_packed_source(self, source: FusedMoEMethodBase) -> None:
        """Load through `source`, the method of a checkpoint whose experts are INT4 already."""
        self.packed_source = source
        self.uses_meta_device = False

    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        if self.packed_source is not None:
            self.packed_source.create_weights(layer, *args, **kwargs)
        else:
            kwargs["weight_loader"] = sharding_loader(layer)
            super().create_weights(layer, *args, **kwargs)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        # vLLM calls this again when the whole model has loaded. It deletes this mark to reload, so it may be absent.
        if getattr(layer, "_already_called_process_weights_after_loading", False):
            return
        w13, w2 = self.take_weights(layer)
        if not (w13.scales.isfinite().all() and w2.scales.isfinite().all()):
            raise ValueError(
                f"The expert weights of {layer.layer_name} hold NaN or infinity as {w2.scales.dtype}; download or "
                "export the checkpoint again, and serve it in the dtype that it was saved in."
            )
        self.install(layer, w13, w2)
        self.held_bytes = _held_bytes(layer)
        layer._already_called_process_weights_after_loading = True

    def take_weights(self, layer: RoutedExperts) -> tuple[Int4, Int4]:
        """w13 and w2 in INT4. The layer no longer has what it loaded."""
        if self.packed_source is not None:
            return _take_packed(layer, "w13"), _take_packed(layer, "w2")
        return self._round_weights(layer)

    def _round_weights(self, layer: RoutedExperts) -> tuple[Int4, Int4]:
        """vLLM widens the experts a few at a time, calls `round_experts` on them, and joins the results."""

        def round_experts(wide_w13: torch.Tensor, wide_w2: torch.Tensor) -> tuple[torch.Tensor, ...]:
            self._zero_padding(layer, wide_w13, wide_w2)
            w13 = quantize(wide_w13, self.group_size)
            w2 = quantize(wide_w2, self.group_size)
            return w13.packed, w13.scales, w2.packed, w2.scales

        self.source_bytes = layer.w13_weight.nbytes + layer.w2_weight.nbytes
        w13_packed, w13_scales, w2_packed, w2_scales = self.quantize_weights(layer, round_experts)
        self.release_requantization_source_weights(layer)
        return Int4(w13_packed, w13_scales), Int4(w2_packed, w2_scales)

    @abstractmethod
    def install(self, layer: RoutedExperts, w13: Int4, w2: Int4) -> None:
        """Put the INT4 weights in the place of the source's, ready to run."""

    @staticmethod
    def replace_weights(layer: RoutedExperts, w13: PackedAndScales, w2: PackedAndScales) -> None:
        for name, (packed, scales) in {"w13": w13, "w2": w2}.items():
            replace_parameter(layer, f"{name}_weight", packed)
            replace_parameter(layer, f"{name}_weight_scale", scales)


def own_method(layer: RoutedExperts) -> Any:
    """The layer's quantization method, without the wrapper that LoRA puts around it."""
    method = layer.quant_method
    return method.old_quant_method if isinstance(method, FusedMoEModularMethod) else method


def int4_kernel_name(layer: RoutedExperts) -> str | None:
    """Whether under snug's method or an INT4 checkpoint's own. It is None for experts in any other format."""
    method = own_method(layer)
    if isinstance(method, Int4Experts):
        return method.kernel_name
    is_integer = isinstance(method, wna16.CompressedTensorsWNA16MoEMethod)
    if is_integer and method.num_bits == 4 and method.symmetric and method.strategy == "group":
        return method.experts_cls.__name__
    return None


def packed_weights(layer: RoutedExperts, name: str) -> Int4:
    """What an INT4 checkpoint has loaded for `w13` or `w2`."""
    return Int4(getattr(layer, f"{name}_weight_packed").data, getattr(layer, f"{name}_weight_scale").data)


def _take_packed(layer: RoutedExperts, name: str) -> Int4:
    weights = packed_weights(layer, name)
    delattr(layer, f"{name}_weight_packed")
    delattr(layer, f"{name}_weight_scale")
    return weights


def _held_bytes(layer: RoutedExperts) -> int:
    """The memory of the layer's experts, with whatever padding a kernel has added."""
    total = 0
    for name, parameter in layer.named_parameters(recurse=False):
        if name.startswith(("w13_", "w2_")):
            total += parameter.untyped_storage().nbytes()
    return total


def require_whole_groups(
    group_size: int, hidden_size: int, intermediate_size: int, tp_size: int, is_int4_checkpoint: bool = False
) -> None:
    """Refuse a group that would cross two ranks, because the codes would then depend on the tensor parallel size.

    `intermediate_size` is one rank's share.
    """

    def divides_both(size: int) -> bool:
        return hidden_size % size == 0 and intermediate_size % size == 0

    if divides_both(group_size):
        return
    if hidden_size % group_size:
        columns = f"{hidden_size} hidden columns"
    else:
        columns = f"{intermediate_size} intermediate columns per rank at tensor parallel {tp_size}"

    fitting_sizes = [str(size) for size in reversed(CHOICES["group_size"]) if divides_both(size)]
    fits_on_one_rank = hidden_size % group_size == 0 and (intermediate_size * tp_size) % group_size == 0
    if fitting_sizes and not is_int4_checkpoint:  # An INT4 checkpoint has no choice of groups.
        fix = "use " + " or ".join(fitting_sizes)
    elif fits_on_one_rank:
        fix = "lower --tensor-parallel-size, or keep experts whole with --enable-expert-parallel"
        if not is_int4_checkpoint:
            fix += f", or pass {KEEP_EXPERTS}"
    else:
        fix = f"no group size does, so pass {KEEP_EXPERTS}"
    raise ValueError(f"group_size {group_size} does not divide the {columns}; {fix}.")
