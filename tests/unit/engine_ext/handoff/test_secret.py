"""Off the loopback, a pool does not start without a secret. Nothing here opens a socket."""

import json

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from engine_ext.handoff.secret import SECRET_VARIABLE

from rig.models.checkpoints import tiny_config

NEEDS_SECRET = f"has no secret to tell its peers by; set {SECRET_VARIABLE}"


@pytest.fixture(scope="module")
def parser():
    return make_arg_parser(FlexibleArgumentParser())


def read_flags(parser, role, *flags):
    options = json.dumps({"snug": {"role": role}})
    return AsyncEngineArgs.from_cli_args(parser.parse_args(["--additional-config", options, *flags]))


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize(
    "flags", [(), ("--host", "0.0.0.0"), ("--host", "10.0.0.1"), ("--host", "::"), ("--host", "a")]
)
def test_server_that_others_can_reach_needs_a_secret(parser, monkeypatch, role, flags):
    with pytest.raises(ValueError, match=NEEDS_SECRET):
        read_flags(parser, role, *flags)
    assert read_flags(parser, "both", *flags).additional_config == {"snug": {"role": "both"}}
    monkeypatch.setenv(SECRET_VARIABLE, "x" * 16)
    assert read_flags(parser, role, *flags).additional_config == {"snug": {"role": role}}


@pytest.mark.parametrize(
    "flags", [("--host", "127.0.0.1"), ("--host", "localhost"), ("--host", "::1"), ("--uds", "pool"), ("--headless",)]
)
def test_server_that_only_this_machine_can_reach_needs_none(parser, flags):
    assert isinstance(read_flags(parser, "decode", *flags), AsyncEngineArgs)


def configure(folder, role):
    tiny_config("moe").save_pretrained(folder)
    options = {"snug": {"role": role}}
    arguments = EngineArgs(str(folder), quantization="snug", skip_tokenizer_init=True, additional_config=options)
    return arguments.create_engine_config()


def test_side_channel_that_others_can_reach_needs_a_secret_which_stays_out_of_the_configuration(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "10.0.0.1")
    with pytest.raises(ValueError, match=NEEDS_SECRET):
        configure(tmp_path, "prefill")
    monkeypatch.setenv(SECRET_VARIABLE, "open sesame, at some length")
    config = configure(tmp_path, "prefill")
    assert "sesame" not in f"{config!r} {config.additional_config}"


def test_short_secret_is_refused_without_being_shown(tmp_path, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, "sesame")
    with pytest.raises(ValueError, match="fewer than 16 characters") as refusal:
        configure(tmp_path, "decode")
    assert "sesame" not in str(refusal.value)
