"""Tensor parallelism. Workers start slowly, so these tests share them."""

import os
from functools import partial

import numba
import pytest
import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts

from engine_ext.cli.drill.faults import table_names
from engine_ext.guard import executor

from rig.engines import on_the_cpu, rounding_of, score, start
from rig.models.checkpoints import random_tokens
from rig.outcomes import assert_caught, assert_changes_the_victim
from rig.tolerances import assert_agrees

pytestmark = pytest.mark.two_ranks
WRONG_BLOCKS = ("neighbour", "own", "null")


@pytest.mark.slow
def test_unguarded_fault_on_rank_1_changes_the_victims_logits(tiny):
    with start(tiny(), {"guard": "off"}, tensor_parallel_size=2) as llm:
        for whose in WRONG_BLOCKS:
            assert_changes_the_victim(llm, partial(table_names, whose, rank=1))


class TestGuarded:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tiny):
        with start(tiny(), tensor_parallel_size=2) as llm:
            yield llm

    def test_logprobs_agree_with_a_reference_that_rounds_alike(self, llm, tiny):
        assert_agrees(tiny(), *score(llm, random_tokens(0, 300), 40), 32, rounding_of(llm))

    @pytest.mark.parametrize("whose", WRONG_BLOCKS)
    def test_fault_on_rank_1_alone_is_stopped(self, llm, log, whose):
        assert_caught(llm, log, partial(table_names, whose, rank=1), "owner", rank=1)
        assert "rank 0" not in log.text

    def test_other_rank_replies_with_its_verdict_alone(self, llm, monkeypatch):
        replies = []
        stock = executor._VerdictAggregator.aggregate

        def aggregate(aggregator, outputs, output_rank):
            replies.append([type(output).__name__ for output in outputs])
            return stock(aggregator, outputs, output_rank)

        monkeypatch.setattr(executor._VerdictAggregator, "aggregate", aggregate)
        score(llm, random_tokens(1, 20), 3)
        assert {tuple(kinds) for kinds in replies} == {("CheckedOutput", "Verdict")}

    @on_the_cpu
    def test_each_rank_has_its_own_cores_and_no_more_threads(self, llm):
        shares = llm.collective_rpc(
            lambda _: (os.sched_getaffinity(0), torch.get_num_threads(), numba.get_num_threads())
        )
        assert sorted(core for cores, *_ in shares for core in cores) == sorted(os.sched_getaffinity(0))
        assert all(torchs == numbas <= len(cores) for cores, torchs, numbas in shares)

    @on_the_cpu  # A CUDA kernel's own layout hides the codes; the rounding before it is the same code.
    def test_ranks_hold_the_codes_and_scales_of_a_single_one(self, llm, tiny):
        def fetch(worker):
            layers = [layer for layer in worker.get_model().modules() if isinstance(layer, RoutedExperts)]
            return [
                {name: tensor.data.double().numpy() for name, tensor in layer.named_parameters()} for layer in layers
            ]

        with start(tiny()) as single:
            (layers,) = single.collective_rpc(fetch)
        assert [len(layer) for layer in layers] == [4, 4]
        for whole, *shards in zip(layers, *llm.collective_rpc(fetch), strict=True):
            for name, tensor in whole.items():
                parts = [torch.from_numpy(shard[name]) for shard in shards]
                if name.startswith("w13"):  # A rank has its rows of the gate, then its rows of the up projection.
                    parts = [part.unflatten(1, (2, -1)) for part in parts]
                assert torch.equal(torch.cat(parts, 2).view(tensor.shape), torch.from_numpy(tensor))
