"""Tells which prompt a request has, so that a handoff's blocks serve no other."""

import re

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.v1.request import Request

from engine_ext.hashing.adapters import ADAPTER_DIGESTS
from engine_ext.loading.identity import hashed

_NO_MEDIA = ""
_UNHASHED_MEDIA = "unhashed"

# vLLM names a completion [SAMPLE_]cmpl-ID-PROMPT[-RANDOM]. Samples and prompts are numbered from zero.
_SAMPLE_PREFIX = re.compile(r"\A\d+_")
_LATER_PROMPT_ID = re.compile(r"(\d+_)?cmpl-.*-[1-9]\d{0,6}(-[0-9a-f]{8})?")


def first_sample_id(request: Request) -> str:
    """The request id of the first of a request's `n` samples. Only that one's blocks are staged."""
    return _SAMPLE_PREFIX.sub("0_", request.request_id)


def is_later_prompt(request: Request) -> bool:
    """Whether this is not the first prompt of a completion request, and so cannot be handed over.

    vLLM's prefill pool returns only the first prompt's parameters, and its decode pool gives those to every prompt.
    """
    return _LATER_PROMPT_ID.fullmatch(request.request_id) is not None


def hash_prompt(request: Request, num_tokens: int) -> str:
    """A hash of what decides the cache of the first `num_tokens` positions, and of who may share it."""
    token_bytes = np.array(request.all_token_ids[:num_tokens], "<i8").tobytes()
    embedding_bytes = None
    if request.prompt_embeds is not None:
        embedding_bytes = request.prompt_embeds[:num_tokens].contiguous().view(torch.uint8).numpy().data
    adapter = None
    if request.lora_request is not None:
        adapter = (request.lora_request.lora_name, ADAPTER_DIGESTS.get(request))
    return hashed([token_bytes, embedding_bytes, request.cache_salt, adapter])


def hash_media(request: Request, config: VllmConfig) -> str:
    """A hash of the prompt's images and other media, for `may_be_the_same_media`."""
    if not request.mm_features:
        return _NO_MEDIA
    # vLLM hashes the contents of media only for the sake of one of these two caches.
    if config.cache_config.enable_prefix_caching or config.model_config.multimodal_config.mm_processor_cache_gb:
        return hashed([(item.identifier, item.mm_position.offset) for item in request.mm_features])
    return _UNHASHED_MEDIA


def may_be_the_same_media(ours: str, theirs: str) -> bool:
    """Media that a pool has not hashed may be any media, but they are not the same as none."""
    if ours == theirs:
        return True
    if _NO_MEDIA in (ours, theirs):
        return False
    return _UNHASHED_MEDIA in (ours, theirs)
