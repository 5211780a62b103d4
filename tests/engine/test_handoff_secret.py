"""Pools know their own: a decode pool connects nowhere on parameters that its prefill pools have not signed."""

import json
import os
import select
import socket
from unittest import mock

import pytest

from engine_ext.handoff.secret import SECRET_VARIABLE

from rig.handoff_faults import fresh, signed
from rig.pools import Prefiller, answer, expire_leases, pair

SECRET = "0123456789abcdef" * 2


def with_secret(secret):
    return mock.patch.dict(os.environ, {SECRET_VARIABLE: secret})


@pytest.fixture
def listener():
    """A socket of the test's own, to which forged parameters point."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def pointing_at(listener, parameters):
    return parameters | {"remote_port": listener.getsockname()[1], "remote_engine_id": "forged"}


def was_called(listener):
    return bool(select.select([listener], [], [], 0.2)[0])


class TestWithASecret:
    @pytest.fixture(scope="class")
    @classmethod
    def prefiller(cls):
        with with_secret(f"{SECRET}\n"):  # As from a file.
            prefiller = Prefiller()
        yield prefiller
        prefiller.close()

    @pytest.fixture(scope="class")
    @classmethod
    def traffic(cls, prefiller, tiny):
        with with_secret(SECRET), pair(prefiller, tiny(), {"guard": "abort"}) as traffic:
            yield traffic

    def test_parameters_pass_after_a_router_has_rewritten_their_json(self, prefiller, traffic):
        prompt = fresh()
        text = json.dumps(prefiller.prefill(prompt), sort_keys=True)
        assert SECRET not in text
        parameters = json.loads(text) | {"added_by_a_router": 1}
        parameters["remote_blocks_expiry_time"] *= 1 + 2**-52
        assert answer(traffic, prompt, parameters).finish_reason == "length"
        assert traffic.scheduler.guard_counts["snug_handoff_pages_verified"] == 5

    @pytest.mark.parametrize("forgers_secret", [None, "", "another secret, as long"])
    def test_forged_address_is_never_called(self, prefiller, traffic, listener, log, forgers_secret):
        prompt = fresh()
        forged = pointing_at(listener, prefiller.prefill(prompt))
        if forgers_secret is not None:
            with with_secret(forgers_secret):
                forged = signed(forged)
        assert answer(traffic, prompt, forged).finish_reason == "error"
        assert "not as a prefill pool signed them" in log.text
        assert not was_called(listener)
        prefiller.call(expire_leases)

    @pytest.mark.slow
    def test_same_address_is_called_once_it_is_signed(self, prefiller, traffic, listener):
        prompt = fresh()
        answer(traffic, prompt, signed(pointing_at(listener, prefiller.prefill(prompt))))
        assert was_called(listener)


@pytest.mark.slow
def test_pool_without_the_secret_is_refused_by_name(prefiller, tiny, log):
    with with_secret(SECRET), pair(prefiller, tiny()) as traffic:
        prompt = fresh()
        assert answer(traffic, prompt, prefiller.prefill(prompt)).finish_reason == "error"
    assert f"does not have this pool's secret; give both the same {SECRET_VARIABLE}" in log.text
