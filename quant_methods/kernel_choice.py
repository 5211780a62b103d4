"""The choice between snug's Triton kernels and vLLM's own, which `expert_kernels` and `attention_kernels` make."""

from collections.abc import Callable

from vllm.platforms import current_platform

from quant_methods.kernels.tuning.tiles import read_table


def refusal(option: str, obstacle: str) -> str:
    return f"""snug's Triton kernel cannot serve here: {obstacle}. To use vLLM's, set "{option}" to "stock"."""


def takes_snugs_kernel(
    option: str, choice: str, shape: str, obstacle: str | None, stock_name: Callable[[], str]
) -> bool:
    """Whether a layer runs on snug's Triton kernel.

    `option` is the name of the option that decides, and `choice` is its value. `shape` names the layer in the tables.
    `obstacle` says why snug's kernel cannot serve the layer, if it cannot. `stock_name` gives vLLM's kernel for it.
    """
    if choice == "stock":
        return False
    if choice == "snug":
        if obstacle:
            raise ValueError(refusal(option, obstacle))
        return True

    # "auto" takes snug's kernel only where it beat that very kernel of vLLM's, in the engine on this GPU.
    beaten_kernels = read_table(current_platform.get_device_name())["beats"].get(shape)
    if obstacle or not beaten_kernels:
        return False
    return stock_name() in beaten_kernels
