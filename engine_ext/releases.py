"""The releases of vLLM that snug serves on, and all that differs between them.

Every vLLM process imports this module, so it imports nothing of vLLM's.
"""

from importlib.metadata import version
from typing import Any

SUPPORTED = ("0.35", "0.36")  # setup.py and tox.ini name them too.

# The entries of `internals.CALLABLES` whose parameters depend on the release.
_POOL = "vllm.v1.core.block_pool:BlockPool"
_FULL_BLOCKS = "self request blocks num_cached_blocks num_full_blocks block_size kv_cache_group_id block_mask"
_PARTIAL_BLOCK = "self request block num_tokens kv_cache_group_id block_size"
CALLABLES_BY_RELEASE = {
    "0.35": {
        f"{_POOL}.cache_full_blocks": _FULL_BLOCKS,
        f"{_POOL}.cache_partial_block": f"{_PARTIAL_BLOCK} replace_existing_hashes",
    },
    "0.36": {
        f"{_POOL}.cache_full_blocks": f"{_FULL_BLOCKS} materialized",
        f"{_POOL}.cache_partial_block": _PARTIAL_BLOCK,
    },
}


def installed_release() -> str:
    """Such as "0.36"."""
    major, minor, *_ = version("vllm").split(".")
    return f"{major}.{minor}"


def require_supported_vllm() -> None:
    if installed_release() not in SUPPORTED:
        raise ValueError(
            f"snug relies on internals of vLLM {' and '.join(SUPPORTED)}, but vLLM {version('vllm')} is installed; "
            f"run: pip install 'vllm=={SUPPORTED[-1]}.*'"
        )


_IS_0_35 = installed_release() == "0.35"


def has_kv_checksum(transfer_config: Any) -> bool:
    """Whether vLLM's own checksums of transferred pages are on. They came with 0.36."""
    return not _IS_0_35 and transfer_config.enable_kv_checksum


def prefill_checkpoints(input_batch: Any) -> dict[int, dict[int, tuple[int, int]]]:
    """The Mamba states that a step writes outside its block tables: by group and row, an offset and a page.

    0.35 keeps such a state in the block table.
    """
    if _IS_0_35:
        return {}
    return input_batch.mamba_prefill_checkpoints or {}
