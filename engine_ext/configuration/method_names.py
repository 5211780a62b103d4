"""Shows vLLM's checks a quantization method that they know. They branch on its name, and do not know snug's."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator

import vllm.config.vllm
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from engine_ext.extend.replacing import replacing
from quant_methods.formats import source_of
from quant_methods.options import NAME, Options


@contextlib.contextmanager
def under_vllms_names(config: VllmConfig, options: Options) -> Iterator[None]:
    """Goes around vLLM's own checks, so that the flag costs none of the fast paths that they would choose."""
    model = config.model_config
    stock = vllm.config.vllm._one_sided_model_unsupported_reason
    one_sided_reason = functools.partial(_one_sided_reason, stock, options)
    with replacing(vllm.config.vllm, "_one_sided_model_unsupported_reason", one_sided_reason):
        if model.quantization != NAME or has_int4_experts(model, options) or current_platform.is_cpu():
            yield
        else:  # snug changes no weight of this model, so vLLM may decide everything as it does without the flag.
            with _under_checkpoints_method(config):
                yield


def _one_sided_reason(
    stock: Callable[[ModelConfig], str | None], options: Options, model_config: ModelConfig
) -> str | None:
    """Why a model cannot have the one-sided all-to-all, which vLLM gives only to the methods that it knows.

    What matters is the activations that are sent. INT4 experts take them in 16 bits, as unquantized experts do.
    """
    if model_config.quantization != NAME:
        return stock(model_config)
    renamed = copy.copy(model_config)
    renamed.quantization = None if has_int4_experts(model_config, options) else _checkpoints_method(model_config)
    return stock(renamed)


@contextlib.contextmanager
def _under_checkpoints_method(config: VllmConfig) -> Iterator[None]:
    model = config.model_config
    earlier_quant_config = config.quant_config
    model.quantization = _checkpoints_method(model)
    try:
        yield
    finally:
        model.quantization = NAME
    # Meanwhile vLLM has built the quantization config of the checkpoint's method, but the layers need snug's.
    config.quant_config = earlier_quant_config or VllmConfig._get_quantization_config(model, config.load_config)


def has_int4_experts(model: ModelConfig, options: Options) -> bool:
    is_int4_already = source_of(model.model_arch_config.quantization_config).kind == "int4"
    return model.is_moe and (is_int4_already or options.experts != "keep")


def _checkpoints_method(model: ModelConfig) -> str | None:
    checkpoint = model.model_arch_config.quantization_config
    return checkpoint["quant_method"] if checkpoint else None
