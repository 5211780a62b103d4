import torch

from attention_backends.kernels.int4 import codec
from attention_backends.kernels.int4.layout import FIRST_SLOTS, RowShape, codes_and_scales, first_rows
from engine_ext.handoff.decode.rebasing import Rebasing, rebase

SHAPE = RowShape(64)


def test_4_bit_blocks_get_new_keys_and_keep_their_values():
    """Block 2 begins the prompt and block 0 follows it. Block 1 is another request's."""
    torch.manual_seed(0)
    packed = torch.zeros(3, 2, 64, SHAPE.slot_bytes, dtype=torch.uint8)
    codes, scales = codes_and_scales(packed)
    codes[:], scales[:] = codec.encode(SHAPE, torch.randn(3, 2, 64, 128).half())
    first_rows(packed, SHAPE)[2].normal_()
    before = packed.clone()
    rebasing = Rebasing(torch.linalg.qr(torch.randn(2, 64, 64)).Q, torch.randn(2, 1, 64), value_factor=2.0)
    rebase(packed, torch.tensor([2, 0]), rebasing, begins_prompt=True)

    def parts(cache):
        rows = codec.decode(SHAPE, *codes_and_scales(cache))
        return first_rows(cache, SHAPE)[2].float(), rows[2, :, FIRST_SLOTS:], rows[0]

    for old, new, allowed in zip(parts(before), parts(packed), (1e-3, 0.11, 0.11), strict=True):
        keys = old[..., :64] @ rebasing.key_matrix + rebasing.key_shift
        assert (new[..., :64] - keys).norm() < allowed * keys.norm()
        assert torch.equal(new[..., 64:], old[..., 64:])
    assert torch.equal(packed[1], before[1])
