"""What a caller sees of a request that the guard has stopped."""

from vllm.config import VllmConfig


def install(config: VllmConfig) -> None:
    """Safe to repeat."""
