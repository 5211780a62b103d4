"""The CPU's recorded steps of decode."""

import pytest
from vllm import TokensPrompt

from rig.engines import chosen_logprobs, greedy, on_the_cpu, slow, start
from rig.models.checkpoints import random_tokens

pytestmark = on_the_cpu


@pytest.mark.parametrize("family", ["granite", *slow("hybrid")])
def test_replayed_steps_equal_eager_ones_as_the_batch_shrinks_and_grows(tiny, family):
    prompts, runs = [TokensPrompt(prompt_token_ids=random_tokens(seed, 9 * seed + 1)) for seed in range(6)], []
    for eager in (True, False):
        with start(tiny(family), enforce_eager=eager, max_num_seqs=3) as llm:
            results = llm.generate(prompts, [greedy(8 + 7 * index) for index in range(6)], use_tqdm=False)
            (graphs,) = llm.collective_rpc(lambda worker: worker.graphs)
            assert graphs is None if eager else all(graphs.recorded[size] for size in (1, 2, 3))
            if not eager:  # Once it has its graph, a step needs the model's Python no more.
                graphs.forward = None
                llm.generate(prompts[0], greedy(4), use_tqdm=False)
        answers = [result.outputs[0] for result in results]
        runs.append([chosen_logprobs(answer.token_ids, answer.logprobs).tolist() for answer in answers])
    assert runs[0] == runs[1]
