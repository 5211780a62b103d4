"""Refuses an option that would do nothing for this model or on this device."""

from collections.abc import Mapping
from typing import Any

from vllm.config import ModelConfig
from vllm.platforms import current_platform

from quant_methods.formats import source_of
from quant_methods.options import NAME, Options


def refuse_idle_options(model: ModelConfig, options: Options, given: Mapping[str, Any], has_flag: bool) -> None:
    """`given` holds only the options that the user wrote. The model's quantization method must be settled."""
    option = _option_that_needs_int4(options, given)
    obstacle = _obstacle_to_int4(model, options, has_flag)
    if option and obstacle:
        raise ValueError(f"The snug option {option} cannot apply: {obstacle}.")

    stored_size = source_of(model.model_arch_config.quantization_config).group_size
    if stored_size and "group_size" in given and options.group_size != stored_size:
        raise ValueError(
            f'The checkpoint is INT4 already, in groups of {stored_size}; remove the snug option "group_size".'
        )

    if current_platform.is_cpu():
        for name in ("expert_kernels", "attention_kernels"):
            if given.get(name) == "stock":
                raise ValueError(f'vLLM\'s own kernels need a GPU; remove the snug option "{name}": "stock".')
        if options.avoid_kernels:
            raise ValueError('The CPU has one kernel of each kind; remove the snug option "avoid_kernels".')
    if given.get("self_check") and not has_flag:
        raise ValueError('The snug option "self_check" cannot apply: only the guard is on; use --quantization snug.')


def _option_that_needs_int4(options: Options, given: Mapping[str, Any]) -> str | None:
    """The first such option, as the user wrote it."""
    if options.experts == "int4":
        return '"experts": "int4"'
    if "group_size" in given:
        return '"group_size"'
    if options.expert_kernels == "snug":
        return '"expert_kernels": "snug"'
    return None


def _obstacle_to_int4(model: ModelConfig, options: Options, has_flag: bool) -> str | None:
    """Why the engine will have no INT4 experts, and what to do about it."""
    is_int4_already = source_of(model.model_arch_config.quantization_config).kind == "int4"
    if options.experts == "keep" and not is_int4_already:
        return '"experts" is "keep", as in a prefill pool by default; remove the option, or set "experts" to "int4"'
    if not model.is_moe:
        return "the model has no routed experts; remove the option"
    if not has_flag:
        return "only the guard is on; use --quantization snug"
    if model.quantization != NAME:
        return (
            f"snug does not convert this {model.quantization} checkpoint; remove the option, or serve one in BF16, "
            "FP16, or FP8 with dynamic activation scales"
        )
    return None
