import math

import pytest

from quant_methods.options import Options, read_options


@pytest.mark.parametrize("config", [{}, {"other": 1}, {"snug": {}}, object()])
def test_options_that_are_not_given_take_their_defaults(config):
    assert read_options(config) == Options(
        experts="auto",
        group_size=32,
        guard="recompute",
        checksums=True,
        scrub_seconds=60,
        expert_kernels="auto",
        attention_kernels="auto",
        calibration="auto",
        role="both",
        decode_cache="fp8_e4m3",
        staging_tokens=None,
    )


def test_given_values_are_kept():
    assert read_options({"snug": {"guard": "log", "group_size": 128}}) == Options(group_size=128, guard="log")
    assert read_options({"snug": {"scrub_seconds": 0.5}}).scrub_seconds == 0.5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"gaurd": "off"},
            'no option \'gaurd\'; use "experts", "group_size", "guard", "checksums", .* or "staging_tokens"',
        ),
        ({"expert_kernels": "triton"}, 'cannot be \'triton\'; use "auto", "snug" or "stock"'),
        ({"guard": "on"}, '\'guard\' cannot be \'on\'; use "recompute", "abort", "log" or "off"'),
        ({"guard": False}, "'guard' cannot be False"),
        ({"experts": ["int4"]}, "'experts' cannot be"),
        ({"group_size": 48}, "'group_size' cannot be 48; use 32, 64 or 128"),
        ({"group_size": "32"}, "'group_size' cannot be '32'"),
        ({"group_size": 32.0}, "'group_size' cannot be 32.0"),
        *(({"calibration": bad}, 'use "auto", "off" or a path') for bad in ("", False, None)),
        ({"checksums": 1}, "'checksums' cannot be 1; use true or false"),
        *(({"scrub_seconds": bad}, "use a positive number") for bad in (0, -1, "60", True, math.nan, math.inf)),
        ({"guard": "off", "checksums": True}, '"checksums" cannot apply: "guard" is "off"'),
        ({"guard": "off", "scrub_seconds": 5}, '"scrub_seconds" cannot apply'),
        ({"checksums": False, "scrub_seconds": 5}, '"scrub_seconds" cannot apply'),
        *(({"role": "prefill", "staging_tokens": bad}, "positive whole number") for bad in (0, 1.5, "8", True, None)),
        ({"role": "decode", "staging_tokens": 8}, '"staging_tokens" applies only with "role": "prefill"'),
        ({"decode_cache": "bfloat16"}, '"decode_cache" applies only with "role": "prefill"'),
        (True, 'must be an object, not True; write {"snug": {}}'),
        (None, "must be an object"),
    ],
)
def test_bad_option_names_the_choices(given, message):
    with pytest.raises(ValueError, match=message):
        read_options({"snug": given})
