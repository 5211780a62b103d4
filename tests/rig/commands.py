"""The `snug` command, in the test's own process."""

import contextlib
import io
import sys
from unittest import mock

from engine_ext.cli.main import main


def snug(*arguments):
    """Returns what it prints. A refusal is a SystemExit with its message."""
    with (
        mock.patch.object(sys, "argv", ["snug", *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        main()
    return out.getvalue()
