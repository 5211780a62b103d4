"""Faults put into the kernels, on the CPU and, with SNUG_TEST_DEVICE=pretend, into vLLM's and snug's Triton kernels."""

import contextlib
import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.platforms import current_platform

from attention_backends.calibrated import CalibratedAttention
from engine_ext.loading.self_check.experts import check_experts, sampling
from engine_ext.loading.self_check.restart import KernelMismatch
from engine_ext.loading.self_check.worker import CheckingWorker
from quant_methods.experts.int4 import Int4Experts
from quant_methods.kernels.experts import reference
from quant_methods.kernels.int4 import Int4
from quant_methods.kernels.linear.cpu_int4 import rounds_to_bytes

from rig.engines import TINY, rounding_of, score, start
from rig.kernels.expert_cases import in_bytes
from rig.models.checkpoints import random_tokens
from rig.tolerances import assert_agrees

ON_CUDA = current_platform.is_cuda()
on_cuda = pytest.mark.skipif(not ON_CUDA, reason="the CPU has one kernel of each kind")
slow_on_cuda = pytest.mark.slow if ON_CUDA else lambda test: test

AUTO = {"self_check": True}
OURS = AUTO | {"expert_kernels": "snug", "attention_kernels": "snug"} if ON_CUDA else AUTO
LIMITS = TINY | {"max_num_seqs": 2, "max_num_batched_tokens": 80, "max_model_len": 160, "enforce_eager": True}


def worker_of(llm):
    return llm.collective_rpc(lambda wrapper: wrapper.worker)[0]


def kernels_with_mismatches(worker):
    """Runs the check again, on an engine that has started."""
    worker.check_outcomes = []
    mismatches = worker.check_kernels()
    assert not worker.unchecked
    return {mismatch.part for mismatch in mismatches}


def without_signs(w13, w2):
    return w13._replace(scales=w13.scales.abs()), w2._replace(scales=w2.scales.abs())


def with_gate_and_up_swapped(w13, w2):
    return Int4(*(tensor.roll(tensor.shape[1] // 2, 1) for tensor in w13)), w2


def as_zeros(w13, w2):
    return w13, w2._replace(scales=torch.zeros_like(w2.scales))


@contextlib.contextmanager
def laying_out_wrongly(fault, is_affected=lambda method: True):
    """The kernels get wrong weights. It must go inside `sampling`, which the worker enters as it loads."""
    process = Int4Experts.process_weights_after_loading

    def process_wrongly(method, layer):
        install = method.install
        with mock.patch.object(method, "install", lambda layer, *weights: install(layer, *fault(*weights))):
            process(method, layer)

    def choose(method, layer):
        (process_wrongly if is_affected(method) else process)(method, layer)

    with mock.patch.object(Int4Experts, "process_weights_after_loading", choose):
        yield


@contextlib.contextmanager
def with_samples(*arguments, **keywords):
    """Yields an engine's worker, and the samples of its experts, which it has dropped."""
    with sampling() as samples, start(*arguments, **keywords) as llm:
        yield worker_of(llm), samples


@slow_on_cuda
def test_wrong_experts_are_found(tiny):
    with with_samples(tiny("mla", routed_scaling_factor=2.5), OURS, LIMITS) as (worker, samples):
        ((name, sample),) = samples.items()
        layer = sample.layer

        def errors():
            with torch.inference_mode():
                outcomes = check_experts(worker.vllm_config, name, sample, worker.device)
            return [outcome.error / outcome.tolerance for outcome in outcomes]

        rounded = in_bytes if not ON_CUDA and rounds_to_bytes(torch.bfloat16) else torch.Tensor.double
        with mock.patch.object(reference, "experts", functools.partial(reference.experts, rounded=rounded)):
            assert max(errors()) < 0.1

        runner = worker.vllm_config.compilation_config.static_forward_context[layer.layer_name]
        with mock.patch.object(runner, "_maybe_apply_routed_scale_to_output", lambda *outputs: outputs):
            assert min(errors()) > 3
        forward = layer.forward_modular
        with mock.patch.object(layer, "forward_modular", lambda x, weights, ids: forward(x, weights / 2.5, ids)):
            assert min(errors()) > 3

        for fault in (without_signs, with_gate_and_up_swapped, as_zeros):
            w13, w2 = (Int4(*(tensor.to(worker.device) for tensor in weights)) for weights in (sample.w13, sample.w2))
            layer.quant_method.install(layer, *fault(w13, w2))
            assert min(errors()) > 3, fault.__name__


@slow_on_cuda
def test_rotary_part_without_its_scale_is_found(tiny):
    """Under the flag, an FP8 latent's scale is in the weights. So the layer gets one, as if it were not."""
    with start(tiny("mla"), OURS, LIMITS) as llm:
        worker = worker_of(llm)
        layer = next(layer for layer in worker.get_model().modules() if isinstance(layer, MLAAttention))
        layer._k_scale_float = 0.25
        layer._k_scale.fill_(0.25)
        assert kernels_with_mismatches(worker) == set()

        forward_mqa = layer.impl.forward_mqa

        def without_the_scale(query, *arguments):
            latent_query, rotary_query = query
            return forward_mqa((latent_query, rotary_query / layer._k_scale_float), *arguments)

        with mock.patch.object(layer.impl, "forward_mqa", without_the_scale):
            assert kernels_with_mismatches(worker) == {"attention"}


@slow_on_cuda
@pytest.mark.parametrize("cache", ["fp8", "snug_int4"])
def test_key_transform_without_its_inverse_is_found_and_the_cache_is_left_as_it_was(tiny, cache):
    with start(tiny("qwen", head_dim=64), OURS, LIMITS, kv_cache_dtype=cache, block_size=None) as llm:
        worker = worker_of(llm)
        caches = worker.model_runner.kv_caches
        for cache in caches:
            cache.view(torch.uint8).random_(0, 64)
        before = [cache.view(torch.uint8).clone() for cache in caches]
        layer = next(layer for layer in worker.get_model().modules() if isinstance(layer, CalibratedAttention))
        transform = layer.transform
        with mock.patch.object(layer, "transform", lambda query, *others: (query, transform(query, *others)[1])):
            assert kernels_with_mismatches(worker) == {"attention"}
        assert all(torch.equal(cache.view(torch.uint8), bytes) for cache, bytes in zip(caches, before, strict=True))


@slow_on_cuda
def test_kernel_that_is_named_or_has_no_next_stops_the_start(tiny):
    fix = 'remove the snug option "expert_kernels"' if ON_CUDA else "The CPU has no other kernel"
    with (
        laying_out_wrongly(without_signs),
        pytest.raises(KernelMismatch, match=f"rank 0: in a batch of 1, snug's .* kernel is off .*{fix}"),
        start(tiny("qwen"), OURS, LIMITS),
    ):
        pass


@pytest.mark.skipif(ON_CUDA, reason="the same on every device")
def test_check_can_be_turned_off(tiny, log):
    with laying_out_wrongly(without_signs), start(tiny("qwen"), {"self_check": False}, LIMITS):
        assert "checked: off" in log.text


@pytest.mark.skipif(ON_CUDA, reason="the same on every device")
def test_checkpoint_whose_experts_are_zeros_is_refused(tiny):
    def zero_the_experts(tensors):
        for name, tensor in tensors.items():
            if ".experts." in name:
                tensor.zero_()

    with (
        pytest.raises(ValueError, match="are zeros; download"),
        start(tiny("qwen", edit=zero_the_experts), AUTO, LIMITS),
    ):
        pass


@pytest.mark.skipif(ON_CUDA, reason="the same on every device")
def test_check_that_cannot_run_is_reported_and_stops_nothing(tiny, log):
    target = "engine_ext.loading.self_check.pages.build_attn_metadata"
    with mock.patch(target, side_effect=KeyError), start(tiny("qwen"), AUTO, LIMITS):
        assert "snug could not check CpuGqaBackend" in log.text
        assert "not CpuGqaBackend, because the check raised KeyError" in log.text


@on_cuda
def test_auto_starts_again_on_the_next_kernels(tiny, log):
    """vLLM's kernels fail, for the experts and for attention. The first attempt's model must be gone by the second."""
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    models = []
    load_model = CheckingWorker.load_model

    def load_and_note(worker, **keywords):
        gc.collect()
        assert all(model() is None for model in models)
        load_model(worker, **keywords)
        models.extend(weakref.ref(layer) for layer in worker.get_model().modules() if isinstance(layer, RoutedExperts))

    def write_nothing(*arguments):
        pass

    with (
        laying_out_wrongly(with_gate_and_up_swapped, lambda method: "snug" not in method.kernel_name),
        mock.patch.object(TritonAttentionImpl, "do_kv_cache_update", write_nothing),
        mock.patch.object(CheckingWorker, "load_model", load_and_note),
        start(tiny("qwen"), AUTO, LIMITS, max_model_len=36) as llm,
    ):
        assert_agrees(tiny("qwen"), *score(llm, random_tokens(0, 32), 3), 32, rounding_of(llm))
    *warnings, message = log.messages
    assert "Starting again on the next kernel" in warnings[0]
    assert '"avoid_kernels": ["TritonAttentionBackend", "TritonWNA16Experts"]' in warnings[0]
    assert "on snug's Triton kernel" in message
    assert "on SnugGqaBackend" in message


@on_cuda
@pytest.mark.slow
@pytest.mark.two_ranks
def test_mismatch_on_one_rank_moves_both_to_the_next_kernel(tiny):
    def is_vllms_on_the_second_rank(method):
        return "snug" not in method.kernel_name and torch.distributed.get_rank() == 1

    ranks = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "max_model_len": 20}
    with (
        laying_out_wrongly(without_signs, is_vllms_on_the_second_rank),
        start(tiny("qwen"), AUTO, LIMITS, **ranks) as llm,
    ):
        facts = llm.collective_rpc("snug_facts")
    assert [(rank["expert_kernel"], rank["self_check"]) for rank in facts] == [("snug's Triton kernel", "passed")] * 2


@on_cuda
@pytest.mark.slow
def test_start_stops_when_every_kernel_has_failed(tiny):
    with (
        laying_out_wrongly(as_zeros),
        pytest.raises(ValueError, match="No kernel is left for experts"),
        start(tiny("qwen"), AUTO, LIMITS),
    ):
        pass
