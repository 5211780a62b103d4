from types import SimpleNamespace

import psutil
import pytest
import torch

from engine_ext.cli.configs import read_config
from quant_methods.offline.calibration.own_text import PASSAGE_LENGTH, _write_passages, own_rows
from quant_methods.offline.calibration.seeded import seeded_rows
from quant_methods.offline.checkpoint.shards import Shards
from quant_methods.offline.checkpoint.weights import Weights

from rig.models.checkpoints import VOCABULARY, Reference, save_tiny
from rig.models.recent import save_recent


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen", {"initializer_range": 0.2}), ("mla", {"initializer_range": 0.2}), ("granite", {"logits_scaling": 0.5})],
)
def test_passages_are_drawn_from_the_whole_models_own_distribution(tmp_path, family, changes):
    """A sample's mean surprise is the entropy. It would not be with a wrong context, or with scaled logits."""
    model = save_tiny(tmp_path, family, tie_word_embeddings=family == "granite", **changes)
    config = read_config(model)
    rows = own_rows(Weights(Shards(model), config), 2000, 128)
    assert [len(row) for row in rows] == [128] * 16
    passages = torch.tensor(rows).view(-1, PASSAGE_LENGTH)
    prompts = torch.tensor(seeded_rows(len(passages), 2, VOCABULARY, config.get("bos_token_id")))
    with torch.no_grad():
        logprobs = Reference(model, torch.float32).model(torch.cat([prompts, passages], 1)).logits.log_softmax(-1)
    logprobs = logprobs[:, 1:-1]
    entropy = -(logprobs.exp() * logprobs).sum(-1).mean().item()
    assert entropy < 4
    assert -logprobs.gather(2, passages[..., None]).mean().item() == pytest.approx(entropy, abs=0.15)


def test_seeded_rows_stay_in_the_vocabulary_and_favour_its_start():
    rows = torch.tensor(seeded_rows(64, 100, 50_000, 49_999))
    assert rows.shape == (64, 100)
    assert 0 <= rows.min() < rows.max() < 50_000
    assert rows.median() < 5_000
    assert (rows[:, 0] == 49_999).tolist() == [True, False] * 32
    assert torch.tensor(seeded_rows(2, 100, 10, [1, 2])).max() < 10


def test_hybrid_writes_fewer_and_longer_passages_where_their_states_would_not_fit(tmp_path, monkeypatch):
    model = save_recent(tmp_path, "Qwen3-Next").path
    state_bytes = 2 * 4 * 16 * 32 * 4  # Two layers of four heads.
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=3 * 4 * state_bytes))
    passages = _write_passages(Weights(Shards(model), read_config(model)), 256)
    assert 1 < len(passages) < 4
    assert 256 <= passages.numel() < 256 + len(passages)
