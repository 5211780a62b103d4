import contextlib
import logging


class Log(logging.Handler):
    """What snug has logged."""

    def __init__(self):
        super().__init__()
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())

    def clear(self):
        self.messages.clear()

    @property
    def text(self):
        return "\n".join(self.messages)


@contextlib.contextmanager
def listening():
    logger, handler = logging.getLogger("vllm.snug"), Log()
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)
