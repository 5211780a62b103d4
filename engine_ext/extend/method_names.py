"""vLLM's configuration branches on the quantization's name, and does not know snug's."""

import contextlib
import copy
from collections.abc import Iterator

import vllm.config.vllm
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from engine_ext.extend.replacing import replacing
from quant_methods.formats import source_of
from quant_methods.options import NAME, read_options


@contextlib.contextmanager
def under_vllms_names(config: VllmConfig) -> Iterator[None]:
    """For vLLM's own checks, so that the flag costs none of the paths that they would choose."""
    model, keeps_experts = config.model_config, read_options(config.additional_config).experts == "keep"
    stock_reason = vllm.config.vllm._one_sided_model_unsupported_reason

    def one_sided_reason(asked_about: ModelConfig) -> str | None:
        """What matters is the activations that are sent, and INT4 experts take them in 16 bits."""
        if asked_about.quantization != NAME:
            return stock_reason(asked_about)
        renamed = copy.copy(asked_about)
        renamed.quantization = None if _has_int4(asked_about, keeps_experts) else _checkpoints_method(asked_about)
        return stock_reason(renamed)

    with replacing(vllm.config.vllm, "_one_sided_model_unsupported_reason", one_sided_reason):
        if model.quantization != NAME or _has_int4(model, keeps_experts) or current_platform.is_cpu():
            yield
            return
        # snug changes no weight here, so vLLM may decide all as it does without the flag.
        quant_config, model.quantization = config.quant_config, _checkpoints_method(model)
        try:
            yield
        finally:
            model.quantization = NAME
        config.quant_config = quant_config or VllmConfig._get_quantization_config(model, config.load_config)


def _has_int4(model: ModelConfig, keeps_experts: bool) -> bool:
    is_int4 = source_of(model.model_arch_config.quantization_config).kind == "int4"
    return is_int4 or (model.is_moe and not keeps_experts)


def _checkpoints_method(model: ModelConfig) -> str | None:
    checkpoint = model.model_arch_config.quantization_config
    return checkpoint["quant_method"] if checkpoint else None
