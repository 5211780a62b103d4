"""Makes block hashes depend on all that decides a block's contents, where vLLM's leave something out.

They leave out the version of a LoRA adapter. For a KV store that outlives the engine, they also leave out the
weights, their rounding and the calibration. snug adds these as a salt.

Each public function wraps the method of vLLM's `EngineCore` that it is named for, and takes that method as `stock`.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from engine_ext.extend.replacing import Stock
from engine_ext.extend.requested import has_flag, is_requested
from engine_ext.hashing import stores
from engine_ext.hashing.adapters import ADAPTER_DIGESTS, Adapters
from engine_ext.loading.identity import hashed


@dataclass
class _Salts:
    store_salt: str  # Empty if no block outlives the engine.
    adapters: Adapters = field(default_factory=Adapters)


# An engine is here only if it has asked for snug, and has a store or LoRA.
_SALTS: WeakKeyDictionary[EngineCore, _Salts] = WeakKeyDictionary()


def initialize_kv_caches(stock: Stock, core: EngineCore, vllm_config: VllmConfig) -> Any:
    """The workers have loaded the model by now, so one of them can say which weights it is."""
    if is_requested(vllm_config):
        store_salt = ""
        if has_flag(vllm_config) and stores.may_outlive_the_engine(vllm_config):
            store_salt = core.collective_rpc(stores.store_salt)[0]
        if store_salt or vllm_config.lora_config is not None:
            _SALTS[core] = _Salts(store_salt)
    return stock(core, vllm_config)


def preprocess_add_request(stock: Stock, core: EngineCore, request: EngineCoreRequest) -> tuple[Request, int]:
    """`stock` makes the scheduler's request, and hashes its prompt. It also returns the data-parallel wave."""
    salts = _SALTS.get(core)
    if salts is None or core.request_block_hasher is None:
        return stock(core, request)

    adapter = request.lora_request
    if adapter is None:
        if not salts.store_salt:
            return stock(core, request)
        return _preprocess_with_salt(stock, core, request, salts.store_salt)

    salt = salts.store_salt + salts.adapters.version_for(adapter)
    schedulers_request, wave = _preprocess_with_salt(stock, core, request, salt)
    ADAPTER_DIGESTS[schedulers_request] = salts.adapters.digest_of(adapter)
    return schedulers_request, wave


def add_lora(stock: Stock, core: EngineCore, lora_request: LoRARequest) -> bool:
    is_added = stock(core, lora_request)
    if is_added and core in _SALTS:  # An adapter that fails to load leaves the old one in its place.
        _SALTS[core].adapters.note_load(lora_request)
    return is_added


def remove_lora(stock: Stock, core: EngineCore, lora_id: int) -> bool:
    if core in _SALTS:
        _SALTS[core].adapters.note_removal(lora_id)
    return stock(core, lora_id)


def _preprocess_with_salt(stock: Stock, core: EngineCore, request: EngineCoreRequest, salt: str) -> tuple[Request, int]:
    request.block_hashes = None  # A front end may have hashed the prompt already, without the salt.
    if stores.goes_by_cache_salt(core.vllm_config):
        request.cache_salt = hashed([salt, request.cache_salt])  # LMCache limits a salt's length and characters.
        return stock(core, request)

    # A request keeps the hasher with which it was made, so its later blocks get the salt too.
    stock_hasher = core.request_block_hasher
    core.request_block_hasher = partial(_hash_with_salt, stock_hasher, salt)
    try:
        return stock(core, request)
    finally:
        core.request_block_hasher = stock_hasher


def _hash_with_salt(stock_hasher: Stock, salt: str, request: Request) -> Any:
    """The request gets its own `cache_salt` back, since KV events show that to routers and the pools compare it."""
    own_salt = request.cache_salt
    request.cache_salt = f"{salt}:{own_salt or ''}"
    try:
        return stock_hasher(request)
    finally:
        request.cache_salt = own_salt
