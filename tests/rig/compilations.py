import contextlib
from unittest import mock

from numba.core.dispatcher import Dispatcher


@contextlib.contextmanager
def compiling_nothing():
    """Fails if one of the CPU's kernels is compiled, or read from numba's cache, in this process."""
    with mock.patch.object(Dispatcher, "add_overload", autospec=True, side_effect=Dispatcher.add_overload) as added:
        yield
    assert [call.args[0].py_func.__qualname__ for call in added.call_args_list] == []
