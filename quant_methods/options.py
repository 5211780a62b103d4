"""The `snug` key of `--additional-config`. docs/options.md says what each option means."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

import msgspec

NAME = "snug"  # The value of --quantization, and the key in --additional-config.
GUARD_ALONE = "snug_guard"  # The other value of --quantization.

# Flags that error messages suggest.
GUARD_OFF = """--additional-config '{"snug": {"guard": "off"}}'"""
CALIBRATION_OFF = """--additional-config '{"snug": {"calibration": "off"}}'"""


class Options(msgspec.Struct, frozen=True):
    experts: Literal["auto", "int4", "keep"] = "auto"
    group_size: Literal[32, 64, 128] = 32
    guard: Literal["recompute", "abort", "log", "off"] = "recompute"
    checksums: Literal[True, False] = True
    scrub_seconds: float = 60
    expert_kernels: Literal["auto", "snug", "stock"] = "auto"
    attention_kernels: Literal["auto", "snug", "stock"] = "auto"
    self_check: Literal[True, False] = True
    avoid_kernels: Sequence[str] = ()
    calibration: str = "auto"
    role: Literal["both", "prefill", "decode"] = "both"
    decode_cache: Literal["fp8_e4m3", "fp8", "fp8_ds_mla", "snug_int4", "bfloat16", "float16"] = "fp8_e4m3"
    staging_tokens: int | None = None


# For each option, the arguments of its type. Those of a `Literal` are the values that the option may have.
CHOICES: dict[str, tuple[Any, ...]] = {field.name: get_args(field.type) for field in msgspec.structs.fields(Options)}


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
    """The options, with their defaults. It raises `ValueError` for one that is unknown, malformed or of no effect."""
    given = given_options(additional_config) or {}
    for key, value in given.items():
        if key not in CHOICES:
            raise ValueError(f"snug has no option {key!r}; use {_listed(CHOICES)}.")
        _require_valid_value(key, value)
    options = Options(**given)
    _refuse_idle_options(options, given)
    if options.role == "prefill" and options.experts == "auto":
        return msgspec.structs.replace(options, experts="keep")
    return options


def _require_valid_value(key: str, value: Any) -> None:
    """Types are compared exactly, because to Python `True` is an int, and 32.0 equals 32."""
    if key == "scrub_seconds":
        is_valid = type(value) in (int, float) and 0 < value < math.inf
        expected = "a positive number"
    elif key == "staging_tokens":
        is_valid = type(value) is int and value >= 1
        expected = "a positive whole number"
    elif key == "avoid_kernels":
        is_valid = type(value) is list and all(type(name) is str for name in value)
        expected = "a list of names, as the start-up message gives them"
    elif key == "calibration":
        is_valid = type(value) is str and value != ""
        expected = '"auto", "off" or a path'
    else:
        is_valid = any(value == choice and type(value) is type(choice) for choice in CHOICES[key])
        expected = _listed(CHOICES[key])
    if not is_valid:
        raise ValueError(f"The snug option {key!r} cannot be {value!r}; use {expected}.")


def _refuse_idle_options(options: Options, given: Mapping[str, Any]) -> None:
    """Refuse an option that the user gave, if another option leaves it without effect."""
    if "checksums" in given and options.checksums and options.guard == "off":
        raise ValueError('The snug option "checksums" cannot apply: "guard" is "off"; remove one of the two.')
    if "scrub_seconds" in given and (options.guard == "off" or not options.checksums):
        raise ValueError('The snug option "scrub_seconds" cannot apply without the guard and its checksums; remove it.')
    for key in ("decode_cache", "staging_tokens"):
        if key in given and options.role != "prefill":
            raise ValueError(f'The snug option "{key}" applies only with "role": "prefill"; remove it.')


def _listed(values: Iterable[Any]) -> str:
    """The values as JSON, in a phrase such as `32, 64 or 128`."""
    *others, last = (msgspec.json.encode(value).decode() for value in values)
    return f"{', '.join(others)} or {last}"
