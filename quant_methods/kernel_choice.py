"""Between snug's Triton kernels and vLLM's own."""

from collections.abc import Callable

from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

from quant_methods.kernels.tuning.tiles import read_table
from quant_methods.options import read_options


def refusal(option: str, obstacle: str) -> str:
    return f"""snug's Triton kernel cannot serve here: {obstacle}. To use vLLM's, set "{option}" to "stock"."""


def takes_snugs_kernel(option: str, shape: str, obstacle: str | None, stock_name: Callable[[], str]) -> bool:
    """`auto` takes it only where it beat, in the engine on this GPU, the very kernel that vLLM would take."""
    value = getattr(read_options(get_current_vllm_config().additional_config), option)
    if value == "snug" and obstacle:
        raise ValueError(refusal(option, obstacle))
    if value != "auto":
        return value == "snug"
    beaten = read_table(current_platform.get_device_name())["beats"].get(shape)
    return bool(beaten and not obstacle and stock_name() in beaten)
