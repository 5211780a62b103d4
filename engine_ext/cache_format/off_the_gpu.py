"""Asks vLLM's attention backends a question in a child process, so that CUDA does not start in this one.

Importing the backends starts CUDA, and on Blackwell allocates memory. A front end would then hold part of a GPU for
good. vLLM could also no longer fork its engine, which a script without a main guard needs.
"""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

import torch
from torch.overrides import TorchFunctionMode

Answer = TypeVar("Answer")


class _Reply(NamedTuple):
    answer: Any = None
    failure: str = ""  # Why there is no answer.


def ask_off_the_gpu(question: Callable[[], Answer]) -> Answer:
    """Returns `question()`. Raises ChildProcessError, with the traceback, if it fails in the child."""
    # CUDA does not survive a fork, and a daemon may have no children.
    if torch.cuda.is_initialized() or multiprocessing.current_process().daemon:
        return question()

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_answer_in_child, args=(question, sender))
    child.start()
    sender.close()  # The child now holds the only open end, so its death ends the wait below.
    try:
        reply = receiver.recv()
    except EOFError:
        reply = _Reply(failure="The process died.")
    child.join()
    if reply.failure:
        raise ChildProcessError(reply.failure)
    return reply.answer


def _answer_in_child(question: Callable[[], Any], sender: Connection) -> None:
    try:
        with _AllocateNothing():
            sender.send(_Reply(answer=question()))
    except Exception:
        sender.send(_Reply(failure=traceback.format_exc()))


class _AllocateNothing(TorchFunctionMode):
    """Puts on the meta device each tensor that is asked for on a GPU."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "meta"
        return function(*args, **kwargs)
