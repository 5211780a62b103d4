"""Makes block hashes depend on what decides a block's contents, where vLLM's leave that out.

That is the version of a LoRA adapter, and, for a KV store that outlives the engine, the weights, their rounding and
the calibration. These functions wrap those of vLLM's engine core, and take the wrapped one first.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from engine_ext.extend import configure
from engine_ext.hashing import stores
from engine_ext.hashing.adapters import ADAPTER_DIGESTS, Adapters
from engine_ext.hashing.identity import hashed

Stock = Callable[..., Any]


@dataclass
class _Salts:
    store: str  # Empty where no block outlives the engine.
    adapters: Adapters = field(default_factory=Adapters)


_SALTS: WeakKeyDictionary[EngineCore, _Salts] = WeakKeyDictionary()


def start(stock: Stock, core: EngineCore, vllm_config: VllmConfig) -> Any:
    """Runs once the workers have loaded the model."""
    if configure.is_requested(vllm_config):
        has_store = configure.has_flag(vllm_config) and stores.may_outlive_the_engine(vllm_config)
        store = core.collective_rpc(stores.blocks_version)[0] if has_store else ""
        if store or vllm_config.lora_config is not None:
            _SALTS[core] = _Salts(store)
    return stock(core, vllm_config)


def _salted_hashes(hasher: Stock, salt: str, request: Request) -> Any:
    """The request keeps its own `cache_salt`, since KV events show that to routers and the pools compare it."""
    own = request.cache_salt
    request.cache_salt = f"{salt}:{own or ''}"
    try:
        return hasher(request)
    finally:
        request.cache_salt = own


def _with_salt(stock: Stock, core: EngineCore, request: EngineCoreRequest, salt: str) -> Any:
    request.block_hashes = None  # A front end may have hashed the prompt already.
    if stores.goes_by_cache_salt(core.vllm_config):
        request.cache_salt = hashed([salt, request.cache_salt])  # LMCache limits a salt's length and characters.
        return stock(core, request)
    hasher = core.request_block_hasher
    core.request_block_hasher = partial(_salted_hashes, hasher, salt)  # The request keeps it, for its later blocks.
    try:
        return stock(core, request)
    finally:
        core.request_block_hasher = hasher


def hash_request(stock: Stock, core: EngineCore, request: EngineCoreRequest) -> Any:
    salts = _SALTS.get(core)
    if salts is None or core.request_block_hasher is None:
        return stock(core, request)
    adapter = request.lora_request
    if adapter is None:
        return _with_salt(stock, core, request, salts.store) if salts.store else stock(core, request)
    made, wave = _with_salt(stock, core, request, salts.store + salts.adapters.version_for(adapter))
    ADAPTER_DIGESTS[made] = salts.adapters.digest_of(adapter)
    return made, wave


def add_lora(stock: Stock, core: EngineCore, lora_request: LoRARequest) -> bool:
    """An adapter that fails to load leaves the old one in its place."""
    is_added = stock(core, lora_request)
    if is_added and core in _SALTS:
        _SALTS[core].adapters.note_load(lora_request)
    return is_added


def remove_lora(stock: Stock, core: EngineCore, lora_id: int) -> bool:
    if core in _SALTS:
        _SALTS[core].adapters.note_removal(lora_id)
    return stock(core, lora_id)
