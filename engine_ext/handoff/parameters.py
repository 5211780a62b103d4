"""A handoff's `kv_transfer_params`. They pass through the router and perhaps a client, so every field has bounds."""

import hashlib
import hmac
import json
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from vllm.v1.request import Request

from engine_ext.handoff.secret import signature_of
from engine_ext.handoff.terms import Terms, Text

Count = Annotated[int, Meta(ge=0, lt=2**24)]
NumRanks = Annotated[int, Meta(ge=1, le=256)]
# One lane's checksums. Ranks that hold copies of a head need not agree to the bit, so each distinct copy is listed.
PackedLane = Annotated[list[bytes], Meta(max_length=256)]

EXPIRY_DIGITS = 3  # A lease's end is given in whole milliseconds.
_WIRE_DTYPE = np.dtype("<i8")  # Of a checksum.


class Manifest(Struct):
    """What snug adds to the parameters of vLLM's connector."""

    terms: Terms
    prompt: Text  # From `hash_prompt`.
    media: Text  # From `hash_media`.
    checksums: Annotated[dict[Text, PackedLane], Meta(max_length=4096)]  # By lane.
    signature: Text = ""  # Of all the other `Parameters`.


class Parameters(Struct):
    """All that vLLM's connector gets to see in a decode pool. Any other key is dropped."""

    do_remote_prefill: Literal[True]
    remote_block_ids: list[list[Count]]  # For each cache group, blocks of the staging buffer.
    remote_num_tokens: Count
    remote_engine_id: Text
    remote_request_id: Annotated[str, Meta(max_length=4096)]
    remote_host: Annotated[str, Meta(pattern=r"\A[\w.:%-]{1,255}\Z")]
    remote_port: Annotated[int, Meta(ge=1, le=65535)]
    tp_size: NumRanks
    pp_size: NumRanks
    remote_blocks_expiry_time: Annotated[float, Meta(ge=0, le=1e12)]
    remote_lease_extension: Count
    snug: Manifest


class _TermsOfAnyProtocol(Struct):
    version: Text


class _ManifestOfAnyProtocol(Struct):
    terms: _TermsOfAnyProtocol


class _ParametersOfAnyProtocol(Struct):
    """Every protocol keeps its version at `snug.terms.version`, whatever else it changes."""

    snug: _ManifestOfAnyProtocol


def read_version(given: dict[str, Any]) -> str:
    """That of the prefill pool which wrote these parameters. Raises ValueError if they have none."""
    return msgspec.convert(given, _ParametersOfAnyProtocol).snug.terms.version


def sign(parameters: Mapping[str, Any], secret: bytes) -> str:
    """The value of `Manifest.signature`, given the parameters as JSON holds them.

    It survives a router that reorders keys, or changes the last digit of a float.
    """
    signed = {name: parameters[name] for name in Parameters.__struct_fields__}
    signed["snug"] = {**parameters["snug"], "signature": ""}
    signed["remote_blocks_expiry_time"] = round(parameters["remote_blocks_expiry_time"], EXPIRY_DIGITS)
    return signature_of(json.dumps(signed, sort_keys=True).encode(), secret)


def is_signed(parameters: Parameters, secret: bytes) -> bool:
    given = parameters.snug.signature
    return given.isascii() and hmac.compare_digest(given, sign(msgspec.to_builtins(parameters), secret))


def take_parameters(request: Request) -> dict[str, Any]:
    """Removes the parameters from a request, so that vLLM acts only on those that a pool puts back."""
    given = request.kv_transfer_params
    request.kv_transfer_params = None
    if given is not None:
        # They are also in the sampling parameters, where vLLM's runner would read a shift of the prompt's positions.
        sampling_params = copy(request.sampling_params)  # Several samples may share the original.
        sampling_params.extra_args = dict(sampling_params.extra_args)
        sampling_params.extra_args.pop("kv_transfer_params", None)
        request.sampling_params = sampling_params
    return given if isinstance(given, dict) else {}


def pack_lane(copies: Iterable[np.ndarray], prompt_hash: str, lane: str) -> list[bytes]:
    """One lane's entry in `Manifest.checksums`, given each rank's int64 [blocks]."""
    distinct = set()
    for checksums in copies:
        masked = checksums ^ _mask(prompt_hash, lane, len(checksums))
        distinct.add(masked.astype(_WIRE_DTYPE).tobytes())
    return sorted(distinct)


def unpack_lane(manifest: Manifest, lane: str, num_blocks: int) -> np.ndarray:
    """One lane's checksums as int64 [copies, num_blocks]. Raises ValueError if the manifest does not have so many."""
    copies = manifest.checksums.get(lane)
    num_bytes = num_blocks * _WIRE_DTYPE.itemsize
    if not copies or any(len(packed) != num_bytes for packed in copies):
        raise ValueError("the checksums do not cover the blocks")
    masked = np.stack([np.frombuffer(packed, _WIRE_DTYPE) for packed in copies])
    return masked ^ _mask(manifest.prompt, lane, num_blocks)


def _mask(prompt_hash: str, lane: str, num_blocks: int) -> np.ndarray:
    """Checksums travel XORed with this, so that each fits only its own prompt, lane and place in the prompt."""
    stream = hashlib.shake_128(f"{prompt_hash} {lane}".encode())
    return np.frombuffer(stream.digest(num_blocks * _WIRE_DTYPE.itemsize), _WIRE_DTYPE)
