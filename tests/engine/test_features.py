"""What operators turn on beside snug. The CPU has only LoRA; use SNUG_TEST_DEVICE=pretend for the rest."""

import os
from functools import partial

import pytest
import torch
from vllm import TokensPrompt
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.platforms import current_platform

from engine_ext.cli.drill.damage import set_table_entry
from engine_ext.cli.drill.faults import add, table_names
from engine_ext.cli.drill.trial import run

from rig.engines import TINY, chosen_logprobs, greedy, rounding_of, score, start
from rig.models.adapters import save_adapter
from rig.models.checkpoints import Reference, random_tokens
from rig.outcomes import assert_caught
from rig.sound_traffic import mixed_traffic
from rig.tolerances import assert_agrees, distance

on_cuda = pytest.mark.skipif(not current_platform.is_cuda(), reason="needs vLLM's GPU runner")
LIMITS = TINY | {"max_num_seqs": 4, "max_model_len": 160, "enforce_eager": True}
UNIT_SCALES = (1.0, 1.0)


@pytest.mark.skipif(os.environ.get("SNUG_TEST_DEVICE") == "pretend", reason="on CUDA, this needs Marlin")
def test_lora_adapts_int4_experts_for_its_own_requests_only(tiny, tmp_path, log):
    adapter, base, merged = save_adapter(tmp_path, tiny("qwen"))
    prompt = random_tokens(0, 60)
    with start(tiny("qwen"), None, LIMITS, enable_lora=True, max_lora_rank=8) as llm:
        prompts, adapters = [TokensPrompt(prompt_token_ids=prompt)] * 2, [None, LoRARequest("adapter", 1, adapter)]
        results = llm.generate(prompts, greedy(4, prompt_logprobs=0), lora_request=adapters, use_tqdm=False)
        fit = rounding_of(llm)
    assert "experts: INT4" in log.text
    for result, right, wrong in zip(results, (base, merged), (merged, base), strict=True):
        tokens = [*prompt, *result.outputs[0].token_ids]
        logprobs = chosen_logprobs(tokens[1:], [*result.prompt_logprobs[1:], *result.outputs[0].logprobs])
        near, far = (distance(logprobs, Reference(c, torch.float32).logprobs(tokens, fit)) for c in (right, wrong))
        print(f"{near:.4f} from its own model, and {far:.4f} from the other")
        assert near < far / 5


@on_cuda
@pytest.mark.slow
@pytest.mark.two_ranks
@pytest.mark.parametrize("kernels", ["snug", "stock"])
def test_decode_context_parallelism(tiny, log, kernels):
    checkpoint, options = (
        tiny("mla", num_hidden_layers=1, moe_intermediate_size=64),
        {"attention_kernels": kernels, "expert_kernels": "snug"},
    )
    with start(checkpoint, options, LIMITS, tensor_parallel_size=2, decode_context_parallel_size=2) as llm:
        assert_agrees(checkpoint, *score(llm, random_tokens(0, 70), 20), 32, UNIT_SCALES, fresh=70)
        # A retry hits the prefix cache, and so reads rounded what the first run's prefill read fresh.
        assert_caught(llm, log, partial(table_names, "null", rank=1), "owner", rank=1, noise=0.1)


@on_cuda
@pytest.mark.slow
@pytest.mark.two_ranks
@pytest.mark.parametrize("kernels", ["snug", "auto"])
def test_experts_move_between_ranks(tiny, kernels):
    def placement(worker):
        layer = next(layer for layer in worker.get_model().modules() if isinstance(layer, RoutedExperts))
        return layer.w2_weight.flatten(1).sum(1).tolist()

    checkpoint = tiny("mla", num_hidden_layers=1, moe_intermediate_size=64)
    balancing = {"num_redundant_experts": 2, "window_size": 4, "step_interval": 6, "use_async": False}
    parallel = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "enable_eplb": True}
    options = {"expert_kernels": kernels, "attention_kernels": "snug"}
    with start(checkpoint, options, LIMITS, eplb_config=balancing | {"communicator": "torch_gloo"}, **parallel) as llm:
        before = llm.collective_rpc(placement)
        score(llm, random_tokens(0, 20), 8)
        assert llm.collective_rpc(placement) != before
        found = score(llm, random_tokens(1, 120), 4)
    assert_agrees(checkpoint, *found, 32, UNIT_SCALES, fresh=120)


@on_cuda
@pytest.mark.slow
@pytest.mark.parametrize("caching", [False, True], ids=["uncached", "cached"])
def test_mamba_states_get_the_owner_rule(tiny, log, caching):
    def wrong_state(traffic):
        add(traffic, "victim", "bystander", steps=4)
        while len(traffic.outputs) < 2:
            traffic.step()
        yield
        (group,) = set(traffic.scheduler.ledger.groups) - set(traffic.groups)
        states = {name: traffic.manager.get_block_ids(traffic.ids[name])[group] for name in traffic.ids}
        entry = traffic.ids["victim"], group, len(states["victim"]) - 1, states["bystander"][-1]
        traffic.engine.collective_rpc(set_table_entry, args=entry)

    with start(tiny("mamba"), {"experts": "keep", "guard": "abort"}, LIMITS, enable_prefix_caching=caching) as llm:
        assert "it does not check the bytes of the states" in log.text
        log.clear()
        assert bool(mixed_traffic(llm, 1, arrivals=5, longest=12)[2]) == caching
        assert not log.messages
        trial = run(llm.llm_engine, wrong_state, True)
    assert (trial.rule, trial.victim.finish_reason) == ("owner", "error")
    assert len(trial.victim.token_ids) == trial.sound_tokens
