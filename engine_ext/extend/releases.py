"""The releases of vLLM that snug serves on, and all that differs between them.

Every vLLM process imports this module, so it imports nothing of vLLM's.
"""

from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import Any

SUPPORTED = ("0.35", "0.36")  # setup.py and tox.ini name them too.

_BLOCK_POOL = "vllm.v1.core.block_pool:BlockPool"
_FULL_BLOCKS = "self request blocks num_cached_blocks num_full_blocks block_size kv_cache_group_id block_mask"
_PARTIAL_BLOCK = "self request block num_tokens kv_cache_group_id block_size"
_GENERATE = "vllm.entrypoints.generate.api_router:init_generate_state"
_PROCESS_OUTPUTS = "vllm.v1.engine.output_processor:OutputProcessor.process_outputs"
_OUTPUTS = "self engine_core_outputs engine_core_timestamp iteration_stats weight_version"
_KV_CHECKSUMS = "vllm.distributed.kv_transfer.kv_checksum.scheduler:KVChecksumScheduler"
_KIMI_ATTENTION = "vllm.models.kimi_k3.nvidia.mla:MultiHeadLatentAttention._attention"
_GENERATE_STATE = "engine_client state args request_logger supported_tasks"

# The entries of `internals.CALLABLES` whose parameters depend on the release.
CALLABLES_BY_RELEASE = {
    "0.35": {
        f"{_BLOCK_POOL}.cache_full_blocks": _FULL_BLOCKS,
        f"{_BLOCK_POOL}.cache_partial_block": f"{_PARTIAL_BLOCK} replace_existing_hashes",
        _GENERATE: f"{_GENERATE_STATE} default_chat_template_kwargs",
        _PROCESS_OUTPUTS: _OUTPUTS,
        _KIMI_ATTENTION: "self positions q kv_c_normed k_pe attn_out",
    },
    "0.36": {
        f"{_BLOCK_POOL}.cache_full_blocks": f"{_FULL_BLOCKS} materialized",
        f"{_BLOCK_POOL}.cache_partial_block": _PARTIAL_BLOCK,
        _GENERATE: _GENERATE_STATE,
        _PROCESS_OUTPUTS: f"{_OUTPUTS} packed_logprobs first_output_idx",
        _KIMI_ATTENTION: "self positions q kv_c_normed k_pe attn_out layer_name",
        f"{_KV_CHECKSUMS}._verify": "self req_id pending",
        f"{_KV_CHECKSUMS}._compare": "self pending",
        "vllm.v1.core.single_type_kv_cache_manager:MambaManager.prepare_prefill_checkpoint": (
            "self request total_computed_tokens num_tokens_main_model prefill_end num_prompt_tokens retention_interval"
        ),
    },
}

# The fields that each release has beyond those that `internals.py` lists for all.
FIELDS_BY_RELEASE = {
    "0.35": {
        "vllm.v1.engine:EngineCoreOutput": "new_logprobs",
    },
    "0.36": {
        "vllm.v1.core.sched.output:SchedulerOutput": (
            "kv_checksum_scheduled mamba_prefill_checkpoints kv_checksums_to_send"
        ),
        "vllm.v1.core.sched.output:NewRequestData": "prompt_embeds_offset",
        "vllm.v1.outputs:ModelRunnerOutput": "aux_dropped_objects",
        "vllm.v1.engine:EngineCoreOutputs": "packed_logprobs",
        "vllm.v1.engine:EngineCoreOutput": "aux_objects",
    },
}


def installed_release() -> str:
    """The major and minor version, such as "0.36"."""
    major, minor, *_ = version("vllm").split(".")
    return f"{major}.{minor}"


def nearest_release() -> str:
    """The release whose tables apply. The contract tests check an unknown one against the newest that snug knows."""
    release = installed_release()
    return release if release in SUPPORTED else SUPPORTED[-1]


def require_supported_vllm() -> None:
    if installed_release() not in SUPPORTED:
        raise ValueError(
            f"snug relies on internals of vLLM {' and '.join(SUPPORTED)}, but vLLM {version('vllm')} is installed; "
            f"run: pip install 'vllm=={SUPPORTED[-1]}.*'"
        )


_IS_0_35 = installed_release() == "0.35"
HAS_KV_CHECKSUMS = not _IS_0_35  # vLLM's own, of the blocks that one engine sends to another.
NIXL_MOVES_PADDING = _IS_0_35  # That of a block, where later releases move only what its layer uses.


def has_kv_checksum(transfer_config: Any) -> bool:
    """Whether those are on."""
    return HAS_KV_CHECKSUMS and transfer_config.enable_kv_checksum


def prefill_checkpoints(input_batch: Any) -> dict[int, dict[int, tuple[int, int]]]:
    """The Mamba states that a step writes outside its block tables, as `{group: {request: (offset, block_id)}}`.

    A request goes by its place in the batch. There are none on 0.35, which keeps such a state in the block table.
    """
    if _IS_0_35:
        return {}
    return input_batch.mamba_prefill_checkpoints or {}


def shares_its_weights(config: Any) -> bool:
    """Whether the engine maps another process's weights, or lets others map its own. The latter came with 0.36."""
    if config.load_config.load_format in ("ipc_cache", "model_share"):
        return True
    return not _IS_0_35 and config.model_share_config is not None


def with_twin_layers(cache: Any, regroup: Callable[[Any], list[Any]], suffix: str) -> Any:
    """A `KVCacheConfig` with other groups, in which each layer has a twin whose name has this suffix.

    Since 0.36, it also lists the groups of the whole model, and the layers of each pipeline stage.
    """
    fields: dict[str, Any] = {"kv_cache_groups": regroup(cache.kv_cache_groups)}
    if not _IS_0_35:
        fields["global_kv_cache_groups"] = tuple(regroup(cache.global_kv_cache_groups))
        fields["pipeline_stages"] = tuple(
            replace(stage, layers=stage.layers | {name + suffix for name in stage.layers})
            for stage in cache.pipeline_stages
        )
    return replace(cache, **fields)
