"""What `snug pools` and `snug tune` refuse before they start anything."""

import socket

import pytest

from engine_ext.cli.tune.steps import Times

from rig.commands import snug
from rig.engines import on_the_cpu
from rig.servers import free_port


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "remove --host"),
        (["--decode=--host=0.0.0.0"], "remove --host"),
        (["--additional-config", '{"snug": {"role": "decode"}}'], 'its own "role"'),
        (["--additional-config", "[]"], "must be a JSON object"),
        (["--additional-config", '{"snug": 1}'], "must be an object"),
        (["--port", 65534], "cannot have 65536"),
    ],
)
def test_pools_refuse_arguments_that_cannot_work(flags, message):
    with pytest.raises(SystemExit, match=message):
        snug("pools", "model", *flags)


def test_pools_refuse_a_port_that_is_taken():
    first = int(free_port(5))
    with socket.create_server(("127.0.0.1", first + 2)), pytest.raises(SystemExit, match=f"cannot have {first + 2}"):
        snug("pools", "model", "--port", first)


@on_the_cpu
@pytest.mark.parametrize(("flags", "message"), [([], "no NVIDIA GPU here"), (["--minutes", "nan"], "must be above 0")])
def test_tuning_says_why_it_cannot_run(flags, message):
    with pytest.raises(SystemExit, match=message):
        snug("tune", "model", *flags)


@pytest.mark.parametrize(
    ("prefill", "small_batch", "large_batch", "wins"),
    [(1, 0.9, 1, True), (1, 0.99, 0.99, False), (1, 0.5, 1.1, False), (1.1, 0.5, 0.5, False)],
)
def test_kernel_wins_only_by_more_than_noise_and_if_it_is_nowhere_slower(prefill, small_batch, large_batch, wins):
    assert Times(prefill, {1: small_batch, 8: large_batch}, {}).beats(Times(1, {1: 1, 8: 1}, {})) == wins
