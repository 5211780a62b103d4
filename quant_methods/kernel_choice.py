"""The choice between snug's Triton kernels and vLLM's own, which `expert_kernels` and `attention_kernels` make."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vllm.platforms import current_platform

from quant_methods.kernels.tuning.tiles import table_of


class OwnKernel(NamedTuple):
    """snug's Triton kernel for one layer."""

    name: str
    shape: str  # The layer's name in the tables.
    obstacle: str | None  # Why the kernel cannot serve the layer, if it cannot.


def refusal(option: str, obstacle: str) -> str:
    return f"""snug's Triton kernel cannot serve here: {obstacle}. To use vLLM's, set "{option}" to "stock"."""


def takes_snugs_kernel(
    option: str, choice: str, avoided: Sequence[str], ours: OwnKernel, stock_name: Callable[[], str | None]
) -> bool:
    """Whether a layer runs on snug's Triton kernel. If not, vLLM has one for it.

    `option` is the name of the option that decides, and `choice` is its value. `stock_name` gives the first of vLLM's
    kernels for the layer that is not avoided, or None if they all are.
    """
    obstacle = 'it is among the "avoid_kernels"' if ours.name in avoided else ours.obstacle
    if choice == "snug":
        if obstacle:
            raise ValueError(refusal(option, obstacle))
        return True

    may_take_ours = choice == "auto" and not obstacle
    if avoided and stock_name() is None:
        if not may_take_ours:
            raise ValueError(
                f"No kernel is left for {ours.shape}: {', '.join(avoided)} failed the self-check, or are among the "
                '"avoid_kernels". Try another release of vLLM, or serve without --quantization snug.'
            )
        return True
    # "auto" takes snug's kernel only where it beat that very kernel of vLLM's, in the engine on this GPU.
    beaten_kernels = table_of(current_platform.get_device_name())["beats"].get(ours.shape, [])
    return may_take_ours and bool(beaten_kernels) and stock_name() in beaten_kernels
