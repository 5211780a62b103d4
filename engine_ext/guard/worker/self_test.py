"""At start-up, each rank shows on its own device that the guard passes a sound step and stops a wrong one."""

from array import array

import torch

from attention_backends.guard.tags import reference
from attention_backends.guard.tags.reference import CLEAN, Geometry, Step
from engine_ext.guard.messages import Update
from engine_ext.guard.worker.inspector import Inspector
from quant_methods.options import GUARD_OFF


def self_test(geometry: Geometry, device: torch.device, checksums: bool) -> None:
    """Prefills two blocks. It also compiles every kernel that serving will launch."""
    cache = torch.ones(3, 64, dtype=torch.uint8, device=device)
    inspector = Inspector({0: geometry}, {0: 2}, blocks=3, rows=1, device=device, layers={0: [cache]})
    tokens = torch.arange(2 * geometry.span, dtype=torch.int32) if not geometry.states else torch.zeros(1).int()
    index, offset, held = reference.locate(geometry, torch.arange(len(tokens)))
    slots = torch.where(held, (index + 1) * geometry.block_size + offset, -1)

    def require(sound: bool, subject: str, update: Update, table: list[int], slots: torch.Tensor) -> None:
        bounds = torch.tensor([0, len(tokens)], dtype=torch.int32)
        step = (torch.tensor([0]), bounds, bounds[1:], tokens, tokens[None], torch.tensor([table]).int(), slots)
        verdicts = inspector.prepare(update, {"test": 0}, {0: Step(*(tensor.to(device) for tensor in step))})()
        if verdicts is None or (int(verdicts[0, 0]) == CLEAN) != sound:
            raise RuntimeError(
                f"The cache guard failed its self-test on {device}: it "
                f"{'flagged a sound' if sound else 'passed a wrong'} {subject}. Check the device and reinstall "
                f"vllm-snug; to serve unguarded, pass {GUARD_OFF}."
            )

    require(True, "block table", Update(0, {1: 11, 2: 12}, [("test", 0, 0, array("q", [11, 12]))]), [1, 2], slots)
    require(False, "block table", Update(1), [2, 1], slots)
    if checksums and not geometry.states:
        verify, unwritten = Update(2, full_blocks=[1, 0]), torch.full_like(slots, -1)
        require(True, "block", verify, [1, 2], slots)
        require(True, "block", verify, [1, 2], unwritten)
        cache[1, 37:38] ^= 4
        require(False, "block", verify, [1, 2], unwritten)
