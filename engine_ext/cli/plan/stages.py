"""Builds an engine's layers on the meta device: those of the first rank of each pipeline stage."""

import copy
from typing import Any
from unittest import mock

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu.spec_decode.eagle import utils as eagle
from vllm.v1.worker.worker_base import WorkerBase

from attention_backends.int4.recent import add_recent_layers
from engine_ext.cli.plan.stand_in import as_rank
from engine_ext.loading.fit.choice import is_fitting, require_fit_for_int4
from engine_ext.loading.fit.start_up import obstacle_in
from quant_methods.formats import INT4_CACHE
from quant_methods.options import read_options


class Stage(WorkerBase):
    """As much of a worker as vLLM needs to lay out the cache. `model` has the drafter too, if the stage holds one."""

    def __init__(self, config: VllmConfig, index: int) -> None:
        parallel = config.parallel_config
        rank = index * parallel.world_size // parallel.pipeline_parallel_size
        super().__init__(config, local_rank=0, rank=rank, distributed_init_method="")
        if current_platform.is_cpu():
            from engine_ext.cpu.layers.install import install_layers_for

            install_layers_for(config.model_config)
        with as_rank(config, rank):
            self.model = torch.nn.ModuleList([initialize_model(config)])
            _add_key_transforms(self.model[0], config)
            if index == parallel.pipeline_parallel_size - 1:
                self.model.extend(_drafters(self.model[0], config))
            if config.cache_config.cache_dtype == INT4_CACHE:
                add_recent_layers(config)
            current_platform.update_block_size_for_backend(config)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return get_kv_cache_layer_configs(self.vllm_config)


def build_stages(arguments: EngineArgs) -> list[Stage]:
    """Each stage has a configuration of its own, as each worker has, since the layers enter themselves in it."""
    stages = []
    for index in range(arguments.pipeline_parallel_size):
        config = copy.deepcopy(arguments).create_engine_config()
        stages.append(Stage(config, index))
    return stages


def _add_key_transforms(model: torch.nn.Module, config: VllmConfig) -> None:
    """The fit will give each GQA key head a mean and two matrices."""
    layers = [layer for layer in model.modules() if isinstance(layer, AttentionLayerBase)]
    if not is_fitting(config):
        return
    obstacle = obstacle_in(config, model, layers)
    require_fit_for_int4(config, read_options(config.additional_config), obstacle)
    if obstacle:
        return
    for layer in layers:
        shape = (layer.num_kv_heads, 1 + 2 * layer.head_size, layer.head_size)
        layer.register_buffer("key_transform", torch.empty(shape, dtype=layer.dtype, device="meta"))


def _drafters(target: torch.nn.Module, config: VllmConfig) -> list[torch.nn.Module]:
    speculation = config.speculative_config
    if speculation is None or speculation.draft_model_config in (None, speculation.target_model_config):
        return []

    def build(vllm_config: VllmConfig, model_config: ModelConfig) -> torch.nn.Module:
        return initialize_model(vllm_config, model_config=model_config, prefix="" if is_head else "draft_model")

    is_head = speculation.uses_target_hidden_states  # As MTP and EAGLE are. It shares the embeddings.
    if not is_head:
        return [build(config, speculation.draft_model_config)]
    with mock.patch.object(eagle, "get_model", build):
        return [eagle.load_eagle_model(target, config)]
