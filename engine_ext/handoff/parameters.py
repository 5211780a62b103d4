"""A handoff's `kv_transfer_params`. They pass through the router and perhaps a client, so none is trusted."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Annotated, Any, Literal

import numpy as np
import torch
from msgspec import Meta, Struct
from vllm.config import VllmConfig
from vllm.v1.request import Request

from engine_ext.handoff.terms import Terms, Text
from engine_ext.hashing.adapters import ADAPTER_DIGESTS
from engine_ext.hashing.identity import hashed

Count = Annotated[int, Meta(ge=0, lt=2**24)]
Ranks = Annotated[int, Meta(ge=1, le=256)]
_UNHASHED = "unhashed"  # With both of its caches off, vLLM does not hash the contents of media.


class Manifest(Struct):
    terms: Terms
    prompt: Text
    media: Text
    # For each lane, the checksums of its blocks. Ranks that hold copies of a head need not agree to the bit.
    checksums: Annotated[dict[Text, Annotated[list[bytes], Meta(max_length=256)]], Meta(max_length=4096)]


class Parameters(Struct):
    """All that vLLM's connector gets to see."""

    do_remote_prefill: Literal[True]
    remote_block_ids: list[list[Count]]
    remote_num_tokens: Count
    remote_engine_id: Text
    remote_request_id: Annotated[str, Meta(max_length=4096)]
    remote_host: Annotated[str, Meta(pattern=r"\A[\w.:%-]{1,255}\Z")]
    remote_port: Annotated[int, Meta(ge=1, le=65535)]
    tp_size: Ranks
    pp_size: Ranks
    remote_blocks_expiry_time: Annotated[float, Meta(ge=0, le=1e12)]
    remote_lease_extension: Count
    snug: Manifest


def take_parameters(request: Request) -> dict[str, Any]:
    """Also from the sampling parameters, where vLLM's runner would read a shift of the prompt's positions."""
    given, request.kv_transfer_params = request.kv_transfer_params, None
    if given is not None:
        request.sampling_params = own = copy(request.sampling_params)  # Several samples may share them.
        own.extra_args = {key: value for key, value in own.extra_args.items() if key != "kv_transfer_params"}
    return given if isinstance(given, dict) else {}


def is_later_prompt(request: Request) -> bool:
    """Of a completion request with several prompts, vLLM returns the first one's parameters, and gives them to all."""
    return bool(re.fullmatch(r"(\d+_)?cmpl-.*-[1-9]\d{0,6}(-[0-9a-f]{8})?", request.request_id))


def prompt_of(request: Request, tokens: int) -> str:
    """A hash of what decides the first `tokens` positions, and who may share them."""
    ids, embeds = np.array(request.all_token_ids[:tokens], "<i8").tobytes(), request.prompt_embeds
    rows = None if embeds is None else embeds[:tokens].contiguous().view(torch.uint8).numpy().data
    adapter = request.lora_request and (request.lora_request.lora_name, ADAPTER_DIGESTS.get(request))
    return hashed([ids, rows, request.cache_salt, adapter])


def media_of(request: Request, config: VllmConfig) -> str:
    """Empty without any."""
    if not request.mm_features:
        return ""
    are_hashed = (
        config.cache_config.enable_prefix_caching or config.model_config.multimodal_config.mm_processor_cache_gb
    )
    items = [(item.identifier, item.mm_position.offset) for item in request.mm_features]
    return hashed(items) if are_hashed else _UNHASHED


def may_be_the_same_media(*both: str) -> bool:
    return len(set(both)) == 1 or (_UNHASHED in both and all(both))


def _bound(checksums: np.ndarray, prompt: str, lane: str) -> np.ndarray:
    """Ties each checksum to the prompt, the head and the position. A second call undoes the first."""
    return checksums ^ np.frombuffer(hashlib.shake_128(f"{prompt} {lane}".encode()).digest(checksums.nbytes), "<i8")


def packed(copies: Iterable[np.ndarray], prompt: str, lane: str) -> list[bytes]:
    return sorted({_bound(checksums, prompt, lane).astype("<i8").tobytes() for checksums in copies})


def unpacked(manifest: Manifest, lengths: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Each lane's checksums as [copies, blocks]. Raises ValueError unless each lane has its length."""
    found = {}
    for lane, blocks in lengths.items():
        copies = manifest.checksums.get(lane)
        if not copies or any(len(copy) != 8 * blocks for copy in copies):
            raise ValueError("the checksums do not cover the blocks")
        found[lane] = np.stack([_bound(np.frombuffer(copy, "<i8"), manifest.prompt, lane) for copy in copies])
    return found
