import torch

from engine_ext.tuning.cases.tolerances import RELATIVE

DTYPES = list(RELATIVE)


def distance(a, b):
    return (a - b).abs().mean().item()


def assert_agrees(
    checkpoint, tokens, logprobs, group_size=None, scales=None, dtype=torch.bfloat16, fresh=0, device="cpu"
):
    """The yardstick is transformers' own distance from float32 in the model's dtype. The logprobs may be the last.

    An engine in float32 must come within a third of BF16's distance. What is left is a rare tie that falls otherwise.
    """
    from rig.models.checkpoints import Reference  # Here, because the kernels' checks run without transformers.

    narrow_dtype = torch.bfloat16 if dtype == torch.float32 else dtype
    exact, narrow = (
        Reference(checkpoint, d, group_size, device).logprobs(tokens, scales, fresh)
        for d in (torch.float32, narrow_dtype)
    )
    error = distance(logprobs, exact[-len(logprobs) :])
    print(f"snug {error:.4f} from float32; transformers in {narrow_dtype} {distance(narrow, exact):.4f}")
    allowed = 1.5 if len(logprobs) == len(exact) else 2.5  # Fewer are noisier.
    assert error < (1 / 3 if dtype == torch.float32 else allowed) * distance(narrow, exact)
    return error
