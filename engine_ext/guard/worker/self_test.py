"""At start-up, each rank shows on its own device that the guard passes a sound step and stops a wrong one."""

from array import array

import torch

from attention_backends.guard.checksums.layout import label_of
from attention_backends.guard.findings import CLEAN, CODE
from attention_backends.guard.geometry import Geometry
from attention_backends.guard.records import GroupInputs
from engine_ext.guard.messages import Update
from engine_ext.guard.worker.inspector import Inspector
from quant_methods.options import GUARD_OFF

# One request, in one cache group, with two blocks.
_REQUEST_ID = "test"
_GROUP = 0
_BLOCK_IDS = [1, 2]
_TAGS = [11, 12]


def self_test(geometry: Geometry, device: torch.device, checksums: bool) -> None:
    """It also compiles every kernel that serving will launch."""
    cache = torch.ones(3, 64, dtype=torch.uint8, device=device)
    inspector = Inspector({_GROUP: geometry}, {_GROUP: 2}, 3, num_rows=1, device=device, layers={_GROUP: [cache]})
    prefill = _prefill(geometry, device)

    admission = Update(
        step=0,
        grants=dict(zip(_BLOCK_IDS, _TAGS, strict=True)),
        expectations=[(_REQUEST_ID, _GROUP, 0, array("q", _TAGS))],
    )
    _require(inspector, admission, prefill, is_sound=True, subject="block table")
    swapped = prefill._replace(block_table=torch.tensor([_BLOCK_IDS[::-1]], dtype=torch.int32).to(device))
    _require(inspector, Update(step=1), swapped, is_sound=False, subject="block table")

    if checksums and not geometry.is_recurrent:
        first_is_due = Update(step=2, due_blocks=array("q", [1]), due_labels=array("q", [label_of(b"", _GROUP)]))
        read_only = prefill._replace(slots=torch.full_like(prefill.slots, -1))
        _require(inspector, first_is_due, prefill, is_sound=True, subject="block")  # Seals.
        _require(inspector, first_is_due, read_only, is_sound=True, subject="block")  # Verifies.
        cache[1, 37:38] ^= 4
        _require(inspector, first_is_due, read_only, is_sound=False, subject="block")


def _prefill(geometry: Geometry, device: torch.device) -> GroupInputs:
    """Fills both blocks, or in a recurrent group makes the first state."""
    num_tokens = 1 if geometry.is_recurrent else 2 * geometry.span
    tokens = torch.arange(num_tokens, dtype=torch.int32)
    block_indices, offsets, is_on_rank = geometry.locate(torch.arange(num_tokens))
    slots = torch.tensor(_BLOCK_IDS)[block_indices] * geometry.block_size + offsets
    inputs = GroupInputs(
        rows=torch.tensor([0]),
        query_start_loc=torch.tensor([0, num_tokens], dtype=torch.int32),
        seq_lens=torch.tensor([num_tokens], dtype=torch.int32),
        input_ids=tokens,
        tokens=tokens[None],
        block_table=torch.tensor([_BLOCK_IDS], dtype=torch.int32),
        slots=torch.where(is_on_rank, slots, -1),
    )
    return GroupInputs(*(tensor.to(device) for tensor in inputs))


def _require(inspector: Inspector, update: Update, inputs: GroupInputs, is_sound: bool, subject: str) -> None:
    findings = inspector.run(inspector.prepare(update, {_REQUEST_ID: 0}, {_GROUP: inputs}))
    assert findings is not None
    is_clean = int(findings[0, CODE]) == CLEAN
    if is_clean != is_sound:
        mistake = "flagged a sound" if is_sound else "passed a wrong"
        raise RuntimeError(
            f"The cache guard failed its self-test on {inspector.device}: it {mistake} {subject}. "
            f"Check the device and reinstall vllm-snug; to serve unguarded, pass {GUARD_OFF}."
        )
