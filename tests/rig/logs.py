import contextlib
import logging


class Log(logging.Filter):
    """What snug has logged. Not a handler, which vLLM would drop as its first engine sets up logging."""

    def __init__(self):
        super().__init__()
        self.messages = []

    def filter(self, record):
        self.messages.append(record.getMessage())
        return True

    def clear(self):
        self.messages.clear()

    @property
    def text(self):
        return "\n".join(self.messages)


@contextlib.contextmanager
def listening():
    logger, log = logging.getLogger("vllm.snug"), Log()
    logger.addFilter(log)
    try:
        yield log
    finally:
        logger.removeFilter(log)
