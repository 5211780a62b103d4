"""The columns of a plan, and the smallest layout that fits. Import it only in a process that stands in for a worker."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import MLAAttention

from engine_ext.cache_format.choice import obstacle_to_fp8
from engine_ext.cli.plan.capacity import Capacity, capacity_of
from engine_ext.cli.plan.splits import valid_splits
from engine_ext.cli.plan.stages import Stage, build_stages
from engine_ext.cli.plan.weights import expert_layers, kept_layers, stored_bytes
from quant_methods.offline.errors import one_line
from quant_methods.options import NAME

_MAX_DEFAULT_CONTEXT = 32_768
_GPUS_IN_A_NODE = 8  # Past this, a layout adds pipeline stages.
_GPU_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
_SPARSE_FORMATS = {"snug": "fp8_e4m3", "snug_ds_mla": "fp8_ds_mla"}  # By the key of each one's column.
_MTP = {"method": "mtp", "num_speculative_tokens": 1}
_ONE_GPU = {
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "data_parallel_size_local": None,
    "decode_context_parallel_size": 1,
    "prefill_context_parallel_size": 1,
    "enable_eplb": False,
}


class Refused(ValueError):
    """vLLM or snug cannot build an engine with these arguments."""


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A model's code raises what it likes.
        cause = one_line(error, max_length=600).rstrip(".")
        raise Refused(cause if isinstance(error, ValueError) else f"{type(error).__name__}: {cause}") from error


def _changed(arguments: EngineArgs, **changes: Any) -> EngineArgs:
    changed = copy.copy(arguments)
    vars(changed).update(changes)
    return changed


def _has_mtp(arguments: EngineArgs) -> bool:
    """Only vLLM knows which checkpoints have such layers. For the others it raises, or names the target itself."""
    try:
        with _as_refusal():
            config = copy.deepcopy(_changed(arguments, speculative_config=_MTP)).create_engine_config()
    except Refused:
        return False
    return "MTP" in config.speculative_config.draft_model_config.architecture


class Planner:
    def __init__(self, arguments: EngineArgs, usable_bytes: int, request_tokens: int | None) -> None:
        """`arguments` has the flag. `usable_bytes` is what each GPU has for the weights and the cache."""
        self._snug = arguments
        others = {key: value for key, value in arguments.additional_config.items() if key != NAME}
        self._stock = _changed(arguments, quantization=None, additional_config=others, kv_cache_dtype="auto")
        self._usable_bytes = usable_bytes

        self.has_mtp = arguments.speculative_config is None and _has_mtp(_changed(arguments, **_ONE_GPU))
        self._whole = self._build_whole(arguments)
        self.obstacle_to_fp8 = obstacle_to_fp8(self._whole.vllm_config)
        self.model_context: int = self._whole.model_config.max_model_len
        self.request_tokens = request_tokens or min(self.model_context, _MAX_DEFAULT_CONTEXT)
        self.splits = valid_splits(self._whole, arguments.enable_expert_parallel)
        self.kept_layers = kept_layers(self._whole.model[0])
        self.has_experts = bool(expert_layers(self._whole.model))

    def _build_whole(self, arguments: EngineArgs) -> Stage:
        """The model on one GPU, with any MTP layers."""
        speculation = _MTP if self.has_mtp else arguments.speculative_config
        with _as_refusal():
            return build_stages(_changed(arguments, speculative_config=speculation, **_ONE_GPU))[0]

    def _capacity(self, arguments: EngineArgs) -> Capacity:
        model_bytes = self._snug_bytes if arguments.quantization == NAME else self._stock_bytes
        with _as_refusal():
            return capacity_of(build_stages(arguments), model_bytes, self._usable_bytes, self.request_tokens)

    @functools.cached_property
    def _snug_bytes(self) -> int:
        return stored_bytes(self._whole.model)

    @functools.cached_property
    def _stock_bytes(self) -> int:
        return stored_bytes(self._build_whole(self._stock).model)

    def with_snug(self) -> Capacity:
        return self._capacity(self._snug)

    def without_snug(self, cache_dtype: str) -> Capacity:
        if cache_dtype != "auto" and self.obstacle_to_fp8:  # vLLM may build such an engine, and fail in its first step.
            raise Refused(self.obstacle_to_fp8)
        return self._capacity(_changed(self._stock, kv_cache_dtype=cache_dtype))

    def snug_columns(self, default: Capacity) -> dict[str, Capacity]:
        """Sparse MLA has two FP8 formats, and so two columns if this GPU reads both."""
        layers = self._whole.model.modules()
        is_sparse = any(isinstance(layer, MLAAttention) and layer.impl.is_sparse for layer in layers)
        if not is_sparse or self._snug.kv_cache_dtype != "auto":
            return {"snug": default}
        columns = {}
        for key, cache_dtype in _SPARSE_FORMATS.items():
            with contextlib.suppress(Refused):
                is_default = cache_dtype == default.cache
                column = default if is_default else self._capacity(_changed(self._snug, kv_cache_dtype=cache_dtype))
                if column.cache == cache_dtype:
                    columns[key] = column
        return {"snug": default} | columns

    def smallest_layout(self, group_size: int) -> dict[str, int] | None:
        """The fewest GPUs on which one request fits, as the sizes of their tensor and pipeline parallelism."""
        fitting_splits = [size for size, groups in self.splits.items() if group_size in groups or len(groups) < 2]
        for num_gpus in _GPU_COUNTS:
            if stored_bytes(self._whole.model[0]) >= num_gpus * self._usable_bytes:
                continue
            num_ranks = max(size for size in fitting_splits if size <= _GPUS_IN_A_NODE and num_gpus % size == 0)
            layout = {"tensor_parallel_size": num_ranks, "pipeline_parallel_size": num_gpus // num_ranks}
            with contextlib.suppress(Refused):
                if self._capacity(_changed(self._snug, **_ONE_GPU | layout)).requests:
                    return layout
        return None
