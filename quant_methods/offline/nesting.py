"""How deep the JSON that snug reads may be. Python's parsers and encoders recurse, and fail at depths of their own."""

from typing import Any

MAX_DEPTH = 100
TOO_DEEP = f"its brackets are nested more than {MAX_DEPTH} deep"


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                below.extend(item.values())
            elif isinstance(item, list):
                below.extend(item)
        if not below:
            return False
        level = below
    return any(isinstance(item, dict | list) for item in level)
