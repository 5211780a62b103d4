import msgspec
import pytest

from engine_ext.handoff.terms import Terms, terms_difference

OURS = Terms(version="2 on vLLM 0.36.0", name="ours", model="fingerprint", cache="fp8_e4m3", block_size=64)


@pytest.mark.parametrize(
    ("change", "sentence"),
    [
        ({"model": "another"}, "give both the same weights."),
        ({"settings": "another"}, "give both the same config.json, --hf-overrides and --dtype."),
        ({"cache": "bfloat16"}, 'set the snug option "decode_cache" there to "fp8_e4m3".'),
        ({"block_size": 32}, "has blocks of 32 tokens, and this pool 64; use one --block-size."),
        ({"calibration": "0123456789"}, "has another calibration ('01234567') than this pool ('none')"),
        ({"layers": "another"}, "give both the same --speculative-config."),
        ({"scales": "another"}, "give both checkpoints with the same k_scale and v_scale,"),
    ],
)
def test_each_difference_is_named_with_its_fix(change, sentence):
    theirs = msgspec.structs.replace(OURS, **change)
    assert sentence in terms_difference(theirs, OURS, require_same_model=True)


def test_one_model_may_have_two_names():
    theirs = msgspec.structs.replace(OURS, name="theirs")
    assert terms_difference(theirs, OURS, require_same_model=True) is None


def test_weights_and_settings_may_differ_if_the_same_model_is_not_required():
    theirs = msgspec.structs.replace(OURS, model="another", settings="another")
    assert terms_difference(theirs, OURS, require_same_model=False) is None
