"""The `snug` key of `--additional-config`."""

import math
from collections.abc import Mapping
from typing import Any, Literal, get_args

import msgspec

NAME = "snug"
GUARD_ALONE = "snug_guard"  # The other value of --quantization.
GUARD_OFF = """--additional-config '{"snug": {"guard": "off"}}'"""
CALIBRATION_OFF = """--additional-config '{"snug": {"calibration": "off"}}'"""


class Options(msgspec.Struct, frozen=True):
    experts: Literal["auto", "int4", "keep"] = "auto"
    group_size: Literal[32, 64, 128] = 32
    guard: Literal["abort", "recompute", "log", "off"] = "abort"
    checksums: Literal[True, False] = True
    scrub_seconds: float = 60
    expert_kernels: Literal["auto", "snug", "stock"] = "auto"
    attention_kernels: Literal["auto", "snug", "stock"] = "auto"
    calibration: str = "auto"
    role: Literal["both", "prefill", "decode"] = "both"
    decode_cache: Literal["fp8_e4m3", "fp8", "fp8_ds_mla", "bfloat16", "float16"] = "fp8_e4m3"
    staging_tokens: int | None = None


CHOICES: dict[str, tuple[Any, ...]] = {field.name: get_args(field.type) for field in msgspec.structs.fields(Options)}


def _listed(values: Any) -> str:
    *others, last = (msgspec.json.encode(value).decode() for value in values)
    return f"{', '.join(others)} or {last}"


def given_options(additional_config: object) -> Mapping[str, Any] | None:
    """What the user wrote under `snug`, or None if the key is absent."""
    if not isinstance(additional_config, Mapping) or NAME not in additional_config:
        return None
    given = additional_config[NAME]
    if not isinstance(given, Mapping):
        raise ValueError(
            f'"snug" in --additional-config must be an object, not {given!r}; write {{"snug": {{}}}} for the defaults.'
        )
    return given


def read_options(additional_config: object) -> Options:
    given = given_options(additional_config) or {}
    for key, value in given.items():
        if key not in CHOICES:
            raise ValueError(f"snug has no option {key!r}; use {_listed(CHOICES)}.")
        if key == "scrub_seconds":
            if type(value) not in (int, float) or not 0 < value < math.inf:
                raise ValueError(f"The snug option {key!r} cannot be {value!r}; use a positive number.")
        elif key == "staging_tokens":
            if type(value) is not int or value < 1:
                raise ValueError(f"The snug option {key!r} cannot be {value!r}; use a positive whole number.")
        elif key == "calibration":
            if type(value) is not str or not value:
                raise ValueError(f'The snug option {key!r} cannot be {value!r}; use "auto", "off" or a path.')
        elif not any(value == choice and type(value) is type(choice) for choice in CHOICES[key]):
            raise ValueError(f"The snug option {key!r} cannot be {value!r}; use {_listed(CHOICES[key])}.")
    options = Options(**given)
    if options.guard == "off" and options.checksums and "checksums" in given:
        raise ValueError('The snug option "checksums" cannot apply: "guard" is "off"; remove one of the two.')
    if "scrub_seconds" in given and (options.guard == "off" or not options.checksums):
        raise ValueError('The snug option "scrub_seconds" cannot apply without the guard and its checksums; remove it.')
    for key in ("decode_cache", "staging_tokens"):
        if key in given and options.role != "prefill":
            raise ValueError(f'The snug option "{key}" applies only with "role": "prefill"; remove it.')
    if options.role == "prefill" and options.experts == "auto":
        return msgspec.structs.replace(options, experts="keep")
    return options
