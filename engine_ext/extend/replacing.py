"""Two ways to change a function of vLLM's that has no hook: for good, or for a while."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

Stock = Callable[..., Any]  # vLLM's own function, as a wrapper gets it.


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, `owner.name(...)` calls `wrapper(stock, ...)`. `owner` is a module or a class."""
    definition = inspect.getattr_static(owner, name)
    is_decorated = isinstance(definition, staticmethod | classmethod)
    stock = definition.__func__ if is_decorated else getattr(owner, name)

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, type(definition)(wrapped) if is_decorated else wrapped)


@contextlib.contextmanager
def replacing(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Inside this context, `owner.name` is `replacement`. `owner` is a module, or an object with that method."""
    earlier = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if earlier is None:  # The method is its class's, and shows again once the object has none.
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)
