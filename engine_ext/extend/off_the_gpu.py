"""Asks vLLM's attention backends a question without starting CUDA in this process.

Importing them starts it, and on Blackwell allocates memory. A front end would then hold part of a GPU for good, and
vLLM could no longer fork its engine, which a script without a main guard needs.
"""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

Answer = TypeVar("Answer")


class _AllocateNothing(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "meta"
        return function(*args, **kwargs)


def _answer(question: Callable[[], Any], sender: Connection) -> None:
    try:
        with _AllocateNothing():
            sender.send((question(), None))
    except Exception:
        sender.send((None, traceback.format_exc()))


def ask_off_the_gpu(question: Callable[[], Answer]) -> Answer:
    """Raises ChildProcessError, with the traceback, if `question` fails in the child."""
    if torch.cuda.is_initialized() or multiprocessing.current_process().daemon:  # Neither can have such a child.
        return question()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(question, sender))
    child.start()
    sender.close()
    try:
        answer, failure = receiver.recv()
    except EOFError:
        answer, failure = None, "The process died."
    child.join()
    if failure:
        raise ChildProcessError(failure)
    return answer
