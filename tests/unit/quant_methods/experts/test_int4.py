import pytest

from quant_methods.experts.int4 import require_whole_groups


def test_group_that_divides_both_sizes_is_accepted():
    require_whole_groups(group_size=64, hidden_size=2880, intermediate_size=2880, tp_size=1)


@pytest.mark.parametrize(
    ("group_size", "hidden_size", "intermediate_size", "tp_size", "message"),
    [
        (
            128,
            2048,
            192,
            4,
            "128 does not divide the 192 intermediate columns per rank at tensor parallel 4; use 64 or 32",
        ),
        (32, 2048, 48, 16, "48 intermediate columns .* lower --tensor-parallel-size, or .* --enable-expert-parallel"),
        (128, 2880, 1024, 1, "the 2880 hidden columns; use 64 or 32"),
        (32, 1000, 1024, 1, 'the 1000 hidden columns; no group size does, so pass .*"experts": "keep"'),
    ],
)
def test_group_that_does_not_divide_a_shard_names_the_fix(group_size, hidden_size, intermediate_size, tp_size, message):
    with pytest.raises(ValueError, match=message):
        require_whole_groups(group_size, hidden_size, intermediate_size, tp_size)


def test_int4_checkpoint_is_offered_neither_another_group_size_nor_kept_experts():
    message = "192 intermediate columns .*; lower --tensor-parallel-size, .*-expert-parallel.$"
    with pytest.raises(ValueError, match=message):
        require_whole_groups(128, hidden_size=2048, intermediate_size=192, tp_size=4, is_int4_checkpoint=True)
