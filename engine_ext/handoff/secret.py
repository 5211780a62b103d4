"""The secret that the pools share. A prefill pool signs each handoff's parameters with it.

It is in the environment, because vLLM logs its options. Every vLLM process imports this module.
"""

import hmac
import ipaddress
import os
from argparse import Namespace
from typing import Any

from engine_ext.extend.replacing import Stock
from quant_methods.options import given_options

SECRET_VARIABLE = "SNUG_POOL_SECRET"
_MIN_LENGTH = 16
_HOW_TO_SET = f"set {SECRET_VARIABLE} to the same value in every pool, such as the output of: openssl rand -hex 32"


def read_secret() -> bytes:
    """Empty if there is none. Blanks around it do not count, since a secret from a file often ends in a newline."""
    secret = os.fsencode(os.environ.get(SECRET_VARIABLE, "").strip())
    if 0 < len(secret) < _MIN_LENGTH:
        raise ValueError(
            f"{SECRET_VARIABLE} has fewer than {_MIN_LENGTH} characters, and could be guessed; {_HOW_TO_SET}"
        )
    return secret


def signature_of(message: bytes, secret: bytes) -> str:
    return hmac.digest(secret, message, "sha256").hex()


def name_of_secret(secret: bytes) -> str:
    """It tells two secrets apart, and gives away neither."""
    return signature_of(b"name", secret)[:16] if secret else ""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_secret_to_listen(host: str) -> None:
    if not read_secret() and not is_loopback(host):
        raise ValueError(
            f"This pool would listen on {host!r}, where others can reach it, and has no secret to tell its peers by; "
            f"{_HOW_TO_SET}"
        )


def check_server_arguments(stock: Stock, cls: type, args: Namespace) -> Any:
    """`stock` reads an engine's arguments from a server's. The server's own address reaches no configuration."""
    arguments = stock(cls, args)
    is_pool = (given_options(arguments.additional_config) or {}).get("role") in ("prefill", "decode")
    given = vars(args)
    if is_pool and "host" in given and not given.get("uds") and not given.get("headless"):
        require_secret_to_listen(args.host or "0.0.0.0")
    return arguments
