"""Checks a worker's model as it loads, and applies its calibration or fits its cache."""

from typing import Any
from weakref import WeakSet

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerBase

from attention_backends.calibrated import calibrate, rotate_keys
from attention_backends.selection import require_honoured
from engine_ext.cache_format.choice import decoding_format
from engine_ext.extend.requested import has_flag
from engine_ext.loading.calibration import own_calibration
from engine_ext.loading.fit.choice import require_fit_for_int4
from engine_ext.loading.fit.start_up import NO_FIT, fit_cache
from engine_ext.loading.latents import folding_latent_scales
from engine_ext.loading.tuned import adopt_tuning
from quant_methods.formats import INT4_CACHE
from quant_methods.options import NAME, read_options

_WEIGHT_SUFFIXES = ("weight", "weight_scale", "weight_scale_inv")


class LoadingWorker(WorkerBase):
    """The lowest of snug's mixins over a worker. It reads the options for all of them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.options = read_options(self.vllm_config.additional_config)
        self.fit = NO_FIT
        self._modules: WeakSet[torch.nn.Module] = WeakSet()

    def load_model(self, **kwargs: Any) -> None:
        config = self.vllm_config
        adopt_tuning(config, self.device)
        calibration = own_calibration(config, self.options)
        with folding_latent_scales(config, self.options, calibration):
            super().load_model(**kwargs)

        model = self.get_model()
        for layer in config.compilation_config.static_forward_context.values():  # A drafter's layers are here too.
            if isinstance(layer, torch.nn.Module):
                self._modules.update(layer.modules())
        if calibration is not None:
            calibrate(model, calibration)
        require_honoured(self.options, model)
        if has_flag(config) and current_platform.is_cuda():
            from quant_methods.experts.cuda import require_routed_scale

            require_routed_scale(model)
        if self.model_config.quantization == NAME:
            _refuse_nan_weights(model)
        self.fit = fit_cache(config, self.options, self.model_runner)
        require_fit_for_int4(config, self.options, self.fit.obstacle)
        if decoding_format(config) == INT4_CACHE:
            for layer in config.compilation_config.static_forward_context.values():
                if isinstance(layer, Attention) and layer.is_draft_layer:
                    rotate_keys(layer)

    def shutdown(self) -> None:
        """vLLM's record for reloading a layer that was rounded as it loaded would keep that layer's memory for good."""
        for module in self._modules:
            LAYERWISE_INFO.pop(module, None)
        super().shutdown()


def _refuse_nan_weights(model: torch.nn.Module) -> None:
    """An FP8 cache never stores NaN, so it would turn a damaged weight into plausible text."""
    for name, weight in model.named_parameters():
        if name.endswith(_WEIGHT_SUFFIXES) and _has_nan(weight):
            raise ValueError(f"The weight {name} holds NaN; download or export the checkpoint again.")


def _has_nan(weight: torch.Tensor) -> bool:
    """Goes by maxima, which need no temporary tensor of the weight's size."""
    if weight.numel() == 0:
        return False
    if weight.dtype == torch.float8_e4m3fn:
        # Its two NaNs are the bytes 0x7F and 0xFF, which are the largest int8 and the largest uint8.
        return bool(weight.view(torch.int8).max() == 0x7F or weight.view(torch.uint8).max() == 0xFF)
    if weight.is_floating_point() and weight.element_size() > 1:
        return bool(weight.max().isnan())
    return False
