"""At start-up, each rank shows on its own device that the guard passes a sound step and stops a wrong one."""

from array import array

import torch

from attention_backends.guard.checksums.layout import Layer
from attention_backends.guard.findings import CLEAN, CODE
from attention_backends.guard.geometry import Geometry
from attention_backends.guard.records import GroupInputs
from engine_ext.guard.messages import Audit, BlockWork, Update
from engine_ext.guard.worker.inspector import Inspector
from quant_methods.options import GUARD_OFF

# One request, in one cache group, with two blocks.
_REQUEST_ID = "test"
_GROUP = 0
_BLOCK_IDS = [1, 2]
_TAGS = [11, 12]
_SLOT_BYTES = 64


def self_test(geometry: Geometry, device: torch.device, checksums: bool) -> None:
    """It also compiles every kernel that serving will launch."""
    num_slots = geometry.block_size if checksums and not geometry.is_recurrent else 0
    cache = torch.ones(3, 1, 1, num_slots, _SLOT_BYTES, dtype=torch.uint8, device=device)
    layers = {_GROUP: [Layer([cache])]} if num_slots else {}
    inspector = Inspector({_GROUP: geometry}, {_GROUP: 2}, num_blocks=3, num_rows=1, device=device, layers=layers)
    num_tokens = 1 if geometry.is_recurrent else 2 * geometry.span
    prefill = _step(geometry, device, 0, num_tokens)

    admission = Update(
        step=0, grants=dict(zip(_BLOCK_IDS, _TAGS, strict=True)), expectations=[(_REQUEST_ID, _GROUP, 0, _TAGS)]
    )
    _require(inspector, admission, prefill, is_sound=True, subject="block table")
    swapped = prefill._replace(block_table=torch.tensor([_BLOCK_IDS[::-1]], dtype=torch.int32).to(device))
    _require(inspector, Update(step=1), swapped, is_sound=False, subject="block table")
    if not layers:
        return

    decode = _step(geometry, device, num_tokens - 1, num_tokens)
    audit = Update(step=2, after=BlockWork(audits={_GROUP: Audit(array("q", _BLOCK_IDS), array("q", _TAGS))}))
    _require(inspector, audit, decode, is_sound=True, subject="block")
    cache[1, 0, 0, 0, -1:] ^= 4
    _require(inspector, audit, decode, is_sound=False, subject="bit")
    if geometry.first_read(num_tokens - 1) < num_tokens - 1:  # Otherwise this step reads no earlier slot.
        cache.zero_()
        _require(inspector, Update(step=3), decode, is_sound=False, subject="block")


def _step(geometry: Geometry, device: torch.device, first_written: int, seq_len: int) -> GroupInputs:
    tokens = torch.arange(seq_len, dtype=torch.int32)
    block_indices, offsets, is_on_rank = geometry.locate(torch.arange(first_written, seq_len))
    slots = torch.tensor(_BLOCK_IDS)[block_indices] * geometry.block_size + offsets
    inputs = GroupInputs(
        rows=torch.tensor([0]),
        query_start_loc=torch.tensor([0, seq_len - first_written], dtype=torch.int32),
        seq_lens=torch.tensor([seq_len], dtype=torch.int32),
        input_ids=tokens[first_written:],
        tokens=tokens[None],
        block_table=torch.tensor([_BLOCK_IDS], dtype=torch.int32),
        slots=torch.where(is_on_rank, slots, -1),
    )
    return GroupInputs(*(tensor.to(device) for tensor in inputs))


def _require(inspector: Inspector, update: Update, inputs: GroupInputs, is_sound: bool, subject: str) -> None:
    inspector.begin(update)
    inspection = inspector.prepare(update, {_REQUEST_ID: 0}, {_GROUP: inputs})
    changed = inspector.run(update, inspection)
    is_clean = int(inspection.findings[0, CODE]) == CLEAN and not any(tags.any() for tags in changed)
    if is_clean != is_sound:
        mistake = "flagged a sound" if is_sound else "passed a wrong"
        raise RuntimeError(
            f"The cache guard failed its self-test on {inspector.device}: it {mistake} {subject}. "
            f"Check the device and reinstall vllm-snug; to serve unguarded, pass {GUARD_OFF}."
        )
