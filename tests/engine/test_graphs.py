"""The CPU's recorded steps of decode."""

import pytest
from vllm import TokensPrompt

from rig.engines import chosen_logprobs, greedy, on_the_cpu, slow, start
from rig.models.checkpoints import random_tokens

pytestmark = on_the_cpu

PROMPTS = [TokensPrompt(prompt_token_ids=random_tokens(seed, 9 * seed + 1)) for seed in range(6)]


def logprobs_of_a_changing_batch(llm):
    """Each request ends at another step, and a waiting one then takes its place."""
    params = [greedy(8 + 7 * index) for index in range(len(PROMPTS))]
    answers = [result.outputs[0] for result in llm.generate(PROMPTS, params, use_tqdm=False)]
    return [chosen_logprobs(answer.token_ids, answer.logprobs).tolist() for answer in answers]


def graphs_of(llm):
    (graphs,) = llm.collective_rpc(lambda worker: worker.graphs)
    return graphs


@pytest.mark.parametrize("family", ["granite", *slow("hybrid")])
def test_replayed_steps_equal_eager_ones_as_the_batch_shrinks_and_grows(tiny, family):
    with start(tiny(family), enforce_eager=True, max_num_seqs=3) as llm:
        eager = logprobs_of_a_changing_batch(llm)
        assert graphs_of(llm) is None

    with start(tiny(family), enforce_eager=False, max_num_seqs=3) as llm:
        assert logprobs_of_a_changing_batch(llm) == eager
        graphs = graphs_of(llm)
        assert all(graphs.recorded[batch_size] for batch_size in (1, 2, 3))
        graphs.forward = None  # Once it has its graph, a step no longer needs the model's Python.
        llm.generate(PROMPTS[0], greedy(4), use_tqdm=False)
