"""Routed experts made INT4 as each layer finishes loading, or loaded so."""

from abc import abstractmethod
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from quant_methods.experts.sharding import sharding_loader
from quant_methods.kernels.int4 import Int4, quantize
from quant_methods.options import CHOICES

KEEP_EXPERTS = """--additional-config '{"snug": {"experts": "keep"}}'"""

_METHODS = {
    "cpu": "engine_ext.cpu.layers.experts.CpuInt4Experts",
    "cuda": "quant_methods.experts.cuda.int4_on_cuda",
}


def int4_method(moe: FusedMoEConfig, group_size: int, is_int4: bool = False) -> "Int4Experts":
    require_whole_groups(group_size, moe.hidden_dim, moe.intermediate_size_per_partition, moe.tp_size, is_int4)
    return resolve_obj_by_qualname(_METHODS[current_platform.device_type])(moe, group_size)


def beyond_plain_silu(moe: FusedMoEConfig) -> dict[str, bool]:
    """Features that none of snug's kernels has, and whether these experts have them."""
    return {
        f"the {moe.activation.value} activation": moe.activation != MoEActivation.SILU,
        "a clamped activation": moe.swiglu_limit is not None,
        "biases": moe.has_bias,
    }


def require_whole_groups(group_size: int, hidden: int, intermediate: int, tp_size: int, is_int4: bool = False) -> None:
    """A group that crossed two ranks would make the codes depend on the tensor parallel size."""
    if hidden % group_size:
        columns = f"{hidden} hidden columns"
    elif intermediate % group_size:
        columns = f"{intermediate} intermediate columns per rank at tensor parallel {tp_size}"
    else:
        return
    fitting = [size for size in reversed(CHOICES["group_size"]) if not hidden % size and not intermediate % size]
    if fitting and not is_int4:  # An INT4 checkpoint has no choice of groups.
        fix = "use " + " or ".join(map(str, fitting))
    elif not hidden % group_size and not intermediate * tp_size % group_size:
        fix = "lower --tensor-parallel-size, or keep experts whole with --enable-expert-parallel"
        fix += "" if is_int4 else f", or pass {KEEP_EXPERTS}"
    else:
        fix = f"no group size does, so pass {KEEP_EXPERTS}"
    raise ValueError(f"group_size {group_size} does not divide the {columns}; {fix}.")


def _taken(layer: RoutedExperts, name: str) -> torch.Tensor:
    tensor = getattr(layer, name).data
    delattr(layer, name)
    return tensor


def _held_bytes(layer: RoutedExperts) -> int:
    """With whatever padding a kernel has added."""
    parameters = layer.named_parameters(recurse=False)
    return sum(value.untyped_storage().nbytes() for name, value in parameters if name.startswith(("w13_", "w2_")))


class Int4Experts(OnlineMoEMethodBase):
    """The rounding, which is the same on every device. A subclass lays the result out for its kernel."""

    kernel_name: str

    def __init__(self, moe: FusedMoEConfig, group_size: int) -> None:
        OnlineMoEMethodBase.__init__(self, moe)  # Not super(): vLLM's own INT4 method refuses all but ROCm.
        self.group_size = group_size
        self.source_bytes = self.held_bytes = 0
        self.packed_source: Any = None

    def loading_as_is(self, source: Any) -> "Int4Experts | None":
        """For an INT4 checkpoint, whose own method is `source`. None if that method should serve it too."""
        self.packed_source, self.uses_meta_device = source, False
        return self

    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        if self.packed_source:
            self.packed_source.create_weights(layer, *args, **kwargs)
            return
        super().create_weights(layer, *args, **kwargs | {"weight_loader": sharding_loader(layer)})

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if getattr(layer, "_already_called_process_weights_after_loading", False):
            return
        if self.packed_source:
            rounded = tuple(
                _taken(layer, f"{name}_weight_{part}") for name in ("w13", "w2") for part in ("packed", "scale")
            )
        else:
            self.source_bytes = layer.w13_weight.nbytes + layer.w2_weight.nbytes
            rounded = self.quantize_weights(layer, lambda w13, w2: self._round(layer, w13, w2))
            self.release_requantization_source_weights(layer)
        w13, w2 = Int4(*rounded[:2]), Int4(*rounded[2:])
        if not (w13.scales.isfinite().all() and w2.scales.isfinite().all()):
            raise ValueError(
                f"The expert weights of {layer.layer_name} hold NaN or infinity as {w2.scales.dtype}; download or "
                "export the checkpoint again, and serve it in the dtype that it was saved in."
            )
        self.install(layer, w13, w2)
        self.held_bytes = _held_bytes(layer)
        layer._already_called_process_weights_after_loading = True

    def _round(self, layer: RoutedExperts, w13: torch.Tensor, w2: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self._zero_padding(layer, w13, w2)
        return (*quantize(w13, self.group_size), *quantize(w2, self.group_size))

    @staticmethod
    def replace_weights(layer: RoutedExperts, w13: tuple[Any, Any], w2: tuple[Any, Any]) -> None:
        for name, (packed, scales) in (("w13", w13), ("w2", w2)):
            replace_parameter(layer, f"{name}_weight", packed)
            replace_parameter(layer, f"{name}_weight_scale", scales)

    @abstractmethod
    def install(self, layer: RoutedExperts, w13: Int4, w2: Int4) -> None:
        """Put the rounded weights in the place of the source's, ready to run."""
