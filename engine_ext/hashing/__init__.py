"""Keeps a cached block from being a hit for a request that would have computed other bytes.

block_hashes.py  salts vLLM's block hashes, in the engine core
adapters.py      the salt for a LoRA adapter: the version of it that the workers hold
stores.py        the salt for a KV store that outlives the engine, and the stores that no salt can reach
"""
