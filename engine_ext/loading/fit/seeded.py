"""Passes seeded tokens through a loaded model, before it has a cache and before it is compiled, and fits its keys."""

import contextlib
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.sequence import IntermediateTensors

from attention_backends.observed import ObservedAttention
from engine_ext.extend.replacing import replacing
from quant_methods.offline.calibration.file import LayerCalibration
from quant_methods.offline.calibration.seeded import seeded_rows, spread_positions

_NUM_SEQUENCES = 8
_SEQUENCE_LENGTH = 128
_MROPE_AXES = 3  # Time, height and width. Text has the same position on each.


@torch.inference_mode()
def fit_layers(config: VllmConfig, runner: Any, layers: list[Attention]) -> dict[int, LayerCalibration]:
    """This rank's share of the fit, by the layers' indices. Every rank must call it."""
    model_config = config.model_config
    context = model_config.max_model_len  # Some models compute RoPE only so far.
    length = min(_SEQUENCE_LENGTH, context)
    bos_token_id = model_config.hf_text_config.to_dict().get("bos_token_id")
    rows = torch.tensor(seeded_rows(_NUM_SEQUENCES, length, model_config.get_vocab_size(), bos_token_id))
    positions = spread_positions(_NUM_SEQUENCES, length, _NUM_SEQUENCES, context)

    num_kv_heads = model_config.get_total_num_kv_heads()
    observers = [ObservedAttention(layer, length, num_kv_heads) for layer in layers]
    step_size = config.scheduler_config.max_num_batched_tokens  # vLLM's buffers hold no more.
    with contextlib.ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(config))
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Compilation mode 1 ignores `skip_compiled`.
        for observer in observers:
            stack.enter_context(replacing(observer.layer, "forward", observer.forward))
        for row, row_positions in zip(rows, positions, strict=True):
            for step_tokens, step_positions in zip(row.split(step_size), row_positions.split(step_size), strict=True):
                _take_step(config, runner, step_tokens, step_positions)
    return {observer.index: observer.fit() for observer in observers if observer.fits_here}


def _take_step(config: VllmConfig, runner: Any, tokens: torch.Tensor, positions: torch.Tensor) -> None:
    """One forward pass of this pipeline stage. The stages pass their few activations through the host."""
    device = runner.device
    num_tokens = len(tokens)
    if config.model_config.uses_mrope:
        positions = positions.repeat(_MROPE_AXES, 1)

    pipeline = get_pp_group()
    earlier_stages = None
    if not pipeline.is_first_rank:
        received = pipeline.recv_object(pipeline.rank_in_group - 1)
        earlier_stages = IntermediateTensors({name: tensor.to(device) for name, tensor in received.items()})

    num_tokens_across_dp = torch.full((config.parallel_config.data_parallel_size,), num_tokens, dtype=torch.int32)
    with (
        runner.maybe_dummy_run_with_lora(config.lora_config, np.array([num_tokens], np.int32), None),
        set_forward_context(None, config, num_tokens, num_tokens_across_dp, skip_compiled=True),
    ):
        output = runner.get_model()(
            input_ids=tokens.to(device, torch.int32),
            positions=positions.to(device),
            intermediate_tensors=earlier_stages,
            inputs_embeds=None,
        )

    if not pipeline.is_last_rank:
        pipeline.send_object({name: tensor.cpu() for name, tensor in output.items()}, pipeline.rank_in_group + 1)
