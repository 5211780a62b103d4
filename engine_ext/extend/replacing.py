"""For a function of vLLM's that has no hook, and that snug needs changed only for a while."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def replacing(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """`owner` is a module, or an object whose class has the method."""
    earlier = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)
