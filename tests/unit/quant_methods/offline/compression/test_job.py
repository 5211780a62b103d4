"""What a run does to the files around it."""

import datetime
import json
import os
import resource
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.utils import chat_template_utils

from engine_ext.cli.configs import read_config
from quant_methods.offline.calibration.data import Sampling
from quant_methods.offline.calibration.file import IN_CHECKPOINT
from quant_methods.offline.checkpoint.shards import INDEX
from quant_methods.offline.compression import output
from quant_methods.offline.compression.job import Recipe, compress

from rig.models.checkpoints import add_mtp_layer, save_tiny
from rig.models.published import save_published
from rig.models.texts import TEMPLATE, add_tokenizer, save_text

SHARD = "part-0.safetensors"
NESTED = "[" * 100_000 + "]" * 100_000


def split_into_shards(folder, count=3):
    """The tensors are dealt out in turn, so that an FP8 weight and its scale land in different shards."""
    single_file = folder / "model.safetensors"
    tensors = load_file(single_file)
    weight_map = {name: f"part-{index % count}.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(weight_map.values()):
        own_tensors = {name: tensors[name] for name in weight_map if weight_map[name] == file}
        save_file(own_tensors, folder / file, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    single_file.unlink()


@pytest.fixture(scope="module")
def pristine_source(tmp_path_factory):
    folder = Path(add_tokenizer(save_tiny(tmp_path_factory.mktemp("pristine") / "source", "qwen")))
    split_into_shards(folder)
    return folder


@pytest.fixture
def source(pristine_source, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(pristine_source, tmp_path / "source")


def run(source, out, group_size=32, sampling=None):
    compress(str(source), read_config(str(source)), out, Recipe(group_size, sampling))
    return contents(out)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tensors_in(folder):
    weight_map = json.loads((folder / INDEX).read_bytes())["weight_map"]
    files = {file: load_file(folder / file) for file in set(weight_map.values())}
    assert sum(map(len, files.values())) == len(weight_map)
    return {name: files[file][name].flatten().view(torch.uint8) for name, file in weight_map.items()}


@pytest.mark.parametrize("tokens", ["none", "own", "data"])
def test_run_that_dies_at_any_write_resumes_to_the_same_bytes(source, tmp_path, monkeypatch, tokens):
    sampling = {"none": None, "own": Sampling(None, 256, 64, False), "data": save_text(tmp_path, 256)}[tokens]
    before = contents(source)
    flush = output.flush
    snapshots = []

    def snapshot_and_flush(path):
        """Each file is flushed before its rename, and its folder after. A kill there would leave this copy."""
        snapshots.append(shutil.copytree(tmp_path / "whole", tmp_path / f"killed-{len(snapshots)}"))
        flush(path)

    with monkeypatch.context() as patch:
        patch.setattr(output, "flush", snapshot_and_flush)
        whole = run(source, tmp_path / "whole", 32, sampling)
    assert len(snapshots) > 2 * len(whole)
    for folder in snapshots:
        left = {name: content for name, content in contents(folder).items() if not name.startswith(".")}
        assert left.items() <= whole.items()
        assert "config.json" not in left or left == whole
        assert run(source, folder, 32, sampling) == whole
    assert contents(source) == before


def test_template_that_prints_the_date_resumes_after_midnight(source, tmp_path, monkeypatch):
    def today_is(day):
        clock = type("Clock", (), {"now": staticmethod(lambda: datetime.datetime(2026, 12, day))})
        monkeypatch.setattr(chat_template_utils, "datetime", clock)

    def dying(path):
        if (tmp_path / "out" / "experts-00000.safetensors").exists():
            raise KeyboardInterrupt

    add_tokenizer(source, TEMPLATE + " w{{ strftime_now('%d') }}")
    chats = [{"messages": [{"role": "user", "content": f"w{word} w{word + 1}"}]} for word in range(40, 80)]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    sampling = Sampling(tmp_path / "chats.jsonl", 128, 32, False)
    today_is(20)
    whole = run(source, tmp_path / "whole", 32, sampling)
    with monkeypatch.context() as patch:
        patch.setattr(output, "flush", dying)
        with pytest.raises(KeyboardInterrupt):
            run(source, tmp_path / "out", 32, sampling)
    today_is(21)
    with pytest.raises(ValueError, match="an unfinished run of another source or settings"):
        run(source, tmp_path / "out", 32, sampling._replace(tokens=64))
    assert run(source, tmp_path / "out", 32, sampling) == whole
    assert run(source, tmp_path / "next-day", 32, sampling) != whole


def test_full_disk_is_named_and_a_rerun_finishes(source, tmp_path):
    whole = run(source, tmp_path / "whole")
    largest_file = max(map(len, whole.values()))
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file - 1, hard_limit))
    try:
        with pytest.raises(ValueError, match=r"Cannot write .*File too large.*run this again to resume"):
            run(source, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert not (tmp_path / "out" / "config.json").exists()
    assert run(source, tmp_path / "out") == whole


def test_folder_of_something_else_is_left_alone(source, tmp_path):
    out = tmp_path / "out"
    finished = run(source, out)
    with pytest.raises(ValueError, match="holds other files"):
        run(source, out)
    assert contents(out) == finished
    (out / output.UNFINISHED).mkdir()
    with pytest.raises(ValueError, match="an unfinished run of another source or settings"):
        run(source, out)
    with pytest.raises(ValueError, match="is within the source"):
        run(source, source / "out")
    with output.Output(tmp_path / "busy").running("job"), pytest.raises(ValueError, match="Another run is writing"):
        run(source, tmp_path / "busy")


def renamed(name):
    return lambda folder: (folder / INDEX).write_text((folder / INDEX).read_text().replace(SHARD, name))


def configured(**changes):
    return lambda folder: (folder / "config.json").write_text(json.dumps(read_config(str(folder)) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / SHARD).unlink(), f"{SHARD} is missing; download it"),
        (lambda folder: (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-1]), "cut short or damaged"),
        (lambda folder: (folder / SHARD).write_text("version https://git-lfs.github.com/spec/v1"), "run git lfs pull"),
        (lambda folder: shutil.copy(folder / "part-1.safetensors", folder / SHARD), "is in both"),
        (lambda folder: (folder / INDEX).write_text("[]"), "is not an index of shards"),
        (renamed(f"../source/{SHARD}"), "names a shard outside its folder"),
        (renamed(f"/{SHARD}"), "names a shard outside its folder"),
        (configured(quantization_config={"quant_method": "gptq"}), "cannot read this gptq checkpoint"),
        (configured(quantization_config={"quant_method": "fp8", "activation_scheme": "static"}), "dynamic activation"),
        (lambda folder: (folder / INDEX).write_text(f'{{"metadata": {NESTED}}}'), "its brackets are nested"),
        (lambda folder: (folder / "config.json").write_text(f'{{"a": {NESTED}}}'), "its brackets are nested"),
        (configured(architectures=json.loads("[" * 200 + "]" * 200)), "its brackets are nested"),
        (configured(quantization_config="fp8"), "quantization_config is malformed"),
        (configured(hidden_size="wide"), "cannot build a model from config.json .*hidden_size"),
    ],
)
def test_unsound_source_is_refused_before_anything_is_written(source, tmp_path, damage, message):
    damage(source)
    with pytest.raises(ValueError, match=message):
        run(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", [SHARD, INDEX, "tokenizer.json"])
def test_file_that_may_not_be_read_is_named_as_such(source, name):
    config = read_config(str(source))
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as scratch:  # Another user may not enter pytest's own.
        folder = shutil.copytree(source, Path(scratch, "source"))
        run(folder, Path(scratch, "readable"))
        for path in (Path(scratch), *folder.iterdir()):
            path.chmod(0 if path.name == name else 0o777)
        os.seteuid(user or 65534)  # Root may read any file.
        try:
            with pytest.raises(ValueError, match=rf"Cannot read .*{name} \(Permission denied\)"):
                compress(str(folder), config, Path(scratch, "out"), Recipe(32))
        finally:
            os.seteuid(user)
        assert not Path(scratch, "out").exists()


def test_what_macos_puts_beside_a_shard_is_passed_over(tmp_path):
    source = Path(save_tiny(tmp_path / "source"))
    clean = run(source, tmp_path / "clean")
    (source / "._model.safetensors").write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X".ljust(4096))
    assert run(source, tmp_path / "out") == clean


def test_models_that_cannot_be_compressed_are_refused_by_name(source, tmp_path):
    def poison(tensors):
        tensors["model.layers.1.mlp.experts.2.up_proj.weight"][0, 0] = torch.nan

    damaged = add_tokenizer(save_tiny(tmp_path / "nan", "qwen", edit=poison))
    for out, sampling in (("plain", None), ("data", save_text(tmp_path, 128))):
        with pytest.raises(ValueError, match=r"layers.1.mlp.experts.2.up_proj holds NaN"):
            run(damaged, tmp_path / out, 32, sampling)
    with pytest.raises(ValueError, match="no routed experts"):
        run(save_tiny(tmp_path / "dense", "hybrid"), tmp_path / "out")
    with pytest.raises(ValueError, match="64 does not divide the experts' 32 columns; use 32"):
        run(source, tmp_path / "out", 64)
    with pytest.raises(ValueError, match=r"FP8 in another form .*or a block-FP8 one"):
        run(save_published(tmp_path / "fp8", "qwen", "fp8_tensors").path, tmp_path / "out")
    with pytest.raises(ValueError, match="INT4 already"):
        run(save_published(tmp_path / "int4", "qwen", "compressed_int4").path, tmp_path / "out")


def test_sharding_changes_no_tensor(tmp_path):
    source = Path(save_published(tmp_path, "qwen", "fp8_blocks").path)
    run(source, tmp_path / "whole")
    split_into_shards(source)
    run(source, tmp_path / "parts")
    torch.testing.assert_close(tensors_in(tmp_path / "parts"), tensors_in(tmp_path / "whole"), rtol=0, atol=0)
    assert read_config(str(tmp_path / "parts")) == read_config(str(tmp_path / "whole"))


def test_data_changes_only_the_experts_that_it_reaches(tmp_path):
    source = add_tokenizer(save_tiny(tmp_path / "source", "mla", edit=add_mtp_layer))
    assert IN_CHECKPOINT not in run(source, tmp_path / "plain")
    assert IN_CHECKPOINT in run(source, tmp_path / "data", 32, save_text(tmp_path, 256))
    plain = tensors_in(tmp_path / "plain")
    data = tensors_in(tmp_path / "data")
    assert {name: len(tensor) for name, tensor in plain.items()} == {name: len(tensor) for name, tensor in data.items()}
    reached = {name for name in plain if ".experts." in name and ".layers.2." not in name and "shape" not in name}
    assert {name for name in plain if not torch.equal(plain[name], data[name])} == reached


def test_own_tokens_change_the_experts_and_write_no_calibration(tmp_path):
    """The source has no tokenizer."""
    source = save_tiny(tmp_path / "source", "qwen")
    run(source, tmp_path / "plain")
    assert IN_CHECKPOINT not in run(source, tmp_path / "own", 32, Sampling(None, 256, 64, False))
    plain = tensors_in(tmp_path / "plain")
    own = tensors_in(tmp_path / "own")
    experts = {name for name in plain if ".experts." in name and "shape" not in name}
    assert {name for name in plain if not torch.equal(plain[name], own[name])} == experts


def test_companions_come_along_and_remote_code_runs_only_if_trusted(source, tmp_path):
    mark = tmp_path / "ran"
    sampling = save_text(tmp_path, 128)
    code = f"open({str(mark)!r}, 'w')\nimport transformers\nclass Own(transformers.PreTrainedTokenizerFast): pass\n"
    (source / "own.py").write_text(code)
    (source / "pytorch_model.bin").touch()
    settings = json.loads((source / "tokenizer_config.json").read_bytes())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    written = run(source, tmp_path / "plain")
    original = contents(source)
    for name in ("own.py", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert written[name] == original[name]
    assert "pytorch_model.bin" not in written
    run(source, tmp_path / "untrusted", 32, sampling)
    assert not mark.exists()
    run(source, tmp_path / "trusted", 32, sampling._replace(trust_remote_code=True))
    assert mark.exists()
