"""How deep the JSON that snug reads may be. Python's parsers and encoders recurse, and fail at depths of their own."""

from typing import Any

MAX_DEPTH = 100
TOO_DEEP = f"its brackets are nested more than {MAX_DEPTH} deep"


def is_too_deep(value: Any) -> bool:
    """Walks one level at a time, so that it does not recurse itself."""
    level = [value]
    for _ in range(MAX_DEPTH):
        next_level: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                next_level.extend(item.values())
            elif isinstance(item, list):
                next_level.extend(item)
        if not next_level:
            return False
        level = next_level
    return any(isinstance(item, dict | list) for item in level)
