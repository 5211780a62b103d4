"""Checks a worker's model as it loads, and applies its calibration."""

from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerBase

from attention_backends.calibrated import calibrate
from attention_backends.selection import require_honoured
from engine_ext.extend.configure import has_flag
from engine_ext.loading.calibration import own_calibration
from engine_ext.loading.latents import folding_latent_scales
from quant_methods.options import NAME, read_options


def _has_nan(weight: torch.Tensor) -> bool:
    if weight.dtype == torch.float8_e4m3fn:  # Its NaNs are the largest bytes of either sign.
        return any(weight.view(byte).max() == torch.iinfo(byte).max for byte in (torch.int8, torch.uint8))
    return weight.is_floating_point() and weight.element_size() > 1 and bool(weight.max().isnan())


def _require_finite_weights(model: torch.nn.Module) -> None:
    """An FP8 cache never stores NaN, so it would turn a damaged weight into plausible text."""
    for name, weight in model.named_parameters():
        if name.endswith(("weight", "weight_scale", "weight_scale_inv")) and weight.numel() and _has_nan(weight):
            raise ValueError(f"The weight {name} holds NaN; download or export the checkpoint again.")


class LoadingWorker(WorkerBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.options = read_options(self.vllm_config.additional_config)

    def load_model(self, **kwargs: Any) -> None:
        calibration = own_calibration(self.vllm_config)
        with folding_latent_scales(self.vllm_config, calibration):
            super().load_model(**kwargs)
        if calibration is not None:
            calibrate(self.get_model(), calibration)
        require_honoured(self.vllm_config, self.get_model())
        if has_flag(self.vllm_config) and current_platform.is_cuda():
            from quant_methods.experts.cuda import require_routed_scale

            require_routed_scale(self.get_model())
        if self.model_config.quantization == NAME:
            _require_finite_weights(self.get_model())
