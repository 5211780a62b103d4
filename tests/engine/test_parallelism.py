"""vLLM's other ways to spread a model, each at size 2."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from engine_ext.cli.drill.faults import FAULTS, table_names

from rig.engines import on_the_cpu, score, start
from rig.faults import LASTING_SEED
from rig.models.checkpoints import random_tokens
from rig.models.published import MODELS
from rig.outcomes import assert_caught
from rig.processes import run_python
from rig.servers import free_port, ray_cluster, serve
from rig.tolerances import distance

pytestmark = [pytest.mark.two_ranks, pytest.mark.slow]
TOKENS = random_tokens(0, 200)
TOLERANCE = 0.02  # In a logprob, on average. Sums in another order are rounded differently, as in BF16 anywhere.


@pytest.fixture(scope="module")
def model(published):
    return published(**MODELS["GLM-5.2"]).path


@pytest.fixture(scope="module")
def alone(model):
    with start(model) as llm:
        return score(llm, TOKENS, 1)[1][:-1]


def assert_matches_and_stops_faults(llm, alone, log):
    error = distance(score(llm, TOKENS, 1)[1][:-1], alone)
    print(f"{error:.4f} from one process")
    assert error < TOLERANCE
    for rank in (0, 1):
        log.clear()
        assert_caught(llm, log, partial(table_names, "neighbour", rank=rank), "owner", rank=rank)
    for name in ("unfilled_page_has_anothers_layer", "running_page_has_a_flipped_bit"):
        log.clear()
        assert_caught(llm, log, *FAULTS[name])


def test_experts(model, alone, log):
    with start(model, tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        assert_matches_and_stops_faults(llm, alone, log)


def test_pipeline(model, alone, log):
    """The second stage is one layer, which reuses the choice of an indexer in the first."""
    with start(model, pipeline_parallel_size=2) as llm:
        assert_matches_and_stops_faults(llm, alone, log)


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_early_stage_does_not_read_its_verdict_in_its_main_loop(tiny, asynchronous):
    def note_readers(worker):
        import threading

        from engine_ext.guard.worker.verdict import PendingVerdict

        worker.readers = set()
        stock = PendingVerdict.read
        PendingVerdict.read = lambda self: worker.readers.add(threading.current_thread().name) or stock(self)

    with start(tiny(), pipeline_parallel_size=2, async_scheduling=asynchronous) as llm:
        llm.collective_rpc(note_readers)
        score(llm, TOKENS, 4)
        first_stage, _ = llm.collective_rpc(lambda worker: worker.readers)
    assert len(first_stage) == 1
    assert "MainThread" not in first_stage


def test_ray(model, alone, log, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    import ray

    with ray_cluster(tmp_path, 2) as address:
        monkeypatch.setenv("RAY_ADDRESS", address)
        try:
            with start(model, tensor_parallel_size=2, distributed_executor_backend="ray") as llm:
                assert_matches_and_stops_faults(llm, alone, log)
        finally:
            ray.shutdown()


def test_data(model, alone, tmp_path):
    flags = ["--quantization", "snug", "--data-parallel-size", "2", "--worker-cls", "rig.faults.FaultyWorker"]
    flags += ["--skip-tokenizer-init", "--max-num-seqs", "8", "--max-num-batched-tokens", "128"]
    with serve(tmp_path, model, *flags, "--kv-cache-memory-bytes", "8M") as client, ThreadPoolExecutor() as pool:

        def ask(rank, seed):
            body = {"prompt_logprobs": 0, "ignore_eos": True}
            headers = {"X-data-parallel-rank": str(rank)}
            answer = client.completions.create(
                model=model, prompt=TOKENS, max_tokens=8, seed=seed, extra_body=body, extra_headers=headers
            )
            found = answer.choices[0].prompt_logprobs[1:]
            return torch.tensor([entry[str(token)]["logprob"] for token, entry in zip(TOKENS[1:], found, strict=True)])

        for faulty in (0, 1):
            victim, bystander = pool.submit(ask, faulty, LASTING_SEED), pool.submit(ask, 1 - faulty, 0)
            print(f"{distance(bystander.result(), alone):.4f} from one process")
            assert distance(bystander.result(), alone) < TOLERANCE
            assert victim.exception().status_code == 503


@on_the_cpu
def test_fault_on_one_rank_of_an_external_launcher_stops_the_request_on_both(tiny):
    code = f"""
from functools import partial
from engine_ext.cli.drill.faults import table_names
from rig.engines import start
from rig.logs import listening
from rig.outcomes import assert_caught
with start({tiny()!r}, tensor_parallel_size=2, distributed_executor_backend="external_launcher", seed=0) as llm:
    with listening() as log:
        assert_caught(llm, log, partial(table_names, "null", rank=1), "owner", rank=1)
"""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda rank: run_python("-c", code, RANK=rank, LOCAL_RANK=rank, **shared), "01"))
