"""Checkpoints at s3:// addresses, through vLLM's Run:ai loader and a mock S3 on the loopback address."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import rig
from rig.engines import on_the_cpu, score, start
from rig.servers import free_port
from rig.tolerances import distance

pytestmark = [on_the_cpu, pytest.mark.slow]

STORED = rig.STORED / "version_1" / "gqa"


@pytest.fixture
def upload(monkeypatch, tmp_path):
    import boto3
    from moto.server import ThreadedMotoServer

    port = free_port()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "RUNAI_STREAMER_S3_ENDPOINT": f"http://127.0.0.1:{port}",
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "VLLM_ASSETS_CACHE": str(tmp_path / "mirror"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    server = ThreadedMotoServer("127.0.0.1", int(port), verbose=False)
    server.start()
    client = boto3.client("s3")
    client.create_bucket(Bucket="models")

    def upload(folder, name):
        for file in filter(Path.is_file, folder.rglob("*")):
            client.upload_file(str(file), "models", f"{name}/{file.relative_to(folder)}")
        return f"s3://models/{name}"

    yield upload
    server.stop()


def test_checkpoints_own_calibration_is_found(upload):
    expected = json.loads((STORED / "logprobs.json").read_text())
    with start(upload(STORED / "compressed", "whole"), dtype="float32") as llm:
        _, logprobs = score(llm, expected["prompt"], 1)
    assert distance(logprobs[:-1], torch.tensor(expected["compressed"])) < 0.005  # It is 0.06 without.


def test_checkpoint_uploaded_without_its_calibration_is_refused(upload, tmp_path):
    copy = shutil.copytree(STORED / "compressed", tmp_path / "copy", ignore=shutil.ignore_patterns("snug"))
    with pytest.raises(ValueError, match="s3://models/part was compressed with a"), start(upload(copy, "part")):
        pass


def test_missing_tensor_is_refused(upload, tmp_path):
    copy = shutil.copytree(STORED / "source", tmp_path / "copy")
    tensors = load_file(STORED / "source" / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, copy / "model.safetensors")
    with pytest.raises(ValueError, match=r"has no tensor for model\.norm\.weight"), start(upload(copy, "normless")):
        pass
