import pytest

from quant_methods.experts.int4 import require_whole_groups


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (
            (128, 2048, 192, 4),
            "128 does not divide the 192 intermediate columns per rank at tensor parallel 4; use 64 or 32",
        ),
        ((32, 2048, 48, 16), "48 intermediate columns .* lower --tensor-parallel-size, or .* --enable-expert-parallel"),
        ((128, 2048, 192, 4, True), "192 intermediate columns .*; lower --tensor-parallel-size, .*-expert-parallel.$"),
        ((64, 2880, 2880, 1), None),
        ((128, 2880, 1024, 1), "the 2880 hidden columns; use 64 or 32"),
        ((32, 1000, 1024, 1), 'the 1000 hidden columns; no group size does, so pass .*"experts": "keep"'),
    ],
)
def test_group_that_does_not_divide_a_shard_names_the_fix(sizes, message):
    if message is None:
        require_whole_groups(*sizes)
    else:
        with pytest.raises(ValueError, match=message):
            require_whole_groups(*sizes)
