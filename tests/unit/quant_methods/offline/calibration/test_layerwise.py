import pytest
import torch

from engine_ext.cli.configs import read_config
from quant_methods.offline.calibration.job import Calibrator
from quant_methods.offline.calibration.layerwise import Layerwise
from quant_methods.offline.checkpoint.shards import Shards
from quant_methods.offline.checkpoint.weights import Weights

from rig.models.checkpoints import Reference, random_tokens, save_tiny
from rig.models.published import MODELS, save_published

CASES = MODELS | {
    "Granite": {"family": "granite"},
    "dense": {"family": "hybrid"},
    "FP8 by channel": {"family": "qwen", "quantization": "compressed_fp8"},
}


@pytest.mark.parametrize("name", CASES)
def test_one_layer_at_a_time_gives_the_whole_models_states(tmp_path, name):
    model = save_published(tmp_path, **CASES[name])
    rows = torch.tensor([random_tokens(seed, 40) for seed in range(3)])
    layerwise = Layerwise(Weights(Shards(model.path), read_config(model.path)))
    layers = layerwise.model.layers
    final_states = []
    layers_in_memory = []

    def record_layers_in_memory(*_):
        layers_in_memory.append([not next(layer.parameters()).is_meta for layer in layers])

    layerwise.model.norm.register_forward_hook(lambda module, inputs, output: final_states.append(output))
    for layer in layers:
        layer.self_attn.register_forward_hook(record_layers_in_memory)
    layerwise.run(rows, torch.arange(40).repeat(3, 1))

    assert layers_in_memory == torch.eye(len(layers)).bool().tolist()
    with torch.no_grad():
        expected = Reference(model.twin, torch.float32).model.model(rows).last_hidden_state
    errors = (final_states[0].cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 0.04


def test_mamba_layers_are_passed_over(tmp_path):
    model = save_tiny(tmp_path, "mamba")
    weights = Weights(Shards(model), read_config(model))
    rows = [random_tokens(seed, 40) for seed in range(4)]
    calibration = Calibrator(weights, cache_tokens=160).run(rows, model)
    assert list(calibration.layers) == [1]
