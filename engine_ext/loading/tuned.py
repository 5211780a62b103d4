"""What `snug tune` has found: a file for each GPU, shape and set of versions, under vLLM's cache folder."""

import json
import re
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.logger import init_logger
from vllm.platforms import current_platform

from engine_ext.extend.requested import has_flag
from engine_ext.loading.identity import hashed
from quant_methods.kernels.tuning import tiles
from quant_methods.options import NAME

logger = init_logger("vllm.snug")

# Keys of `additional_config`.
TRIAL_KEY = f"{NAME}_trial"  # A table that `snug tune` is trying, in the place of the stored ones.
_WINS_KEY = f"{NAME}_tuned_wins"

_PACKAGES = ("vllm-snug", "vllm", "torch", "triton")
_MAX_BYTES = 1 << 20  # A file has about a thousand.


class Tuning(NamedTuple):
    gpu: str
    versions: dict[str, str]
    shape: str
    tiles: list[dict[str, Any]]  # Empty if the kernel failed its check.
    beats: list[str]


def folder() -> Path:
    return Path(envs.VLLM_CACHE_ROOT) / "snug" / "tuning"


def versions() -> dict[str, str]:
    return {package: version(package) for package in _PACKAGES}


def store(tuning: Tuning) -> Path:
    """Another release's file has another name, so it is still there after a rollback."""
    name = re.sub(r"\W+", "_", f"{tuning.gpu} {tuning.shape} {hashed(tuning.versions)[:8]}")
    path = folder() / f"{name}.json"
    folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder()) as scratch:  # An engine may be starting meanwhile.
        unfinished = Path(scratch) / path.name
        unfinished.write_text(json.dumps(tuning._asdict() | {"digest": hashed(tuning)}, indent=1) + "\n", "utf-8")
        unfinished.replace(path)
    return path


def _read(path: Path) -> Tuning:
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError("it is too large")
    fields = json.loads(path.read_bytes())
    tuning = Tuning._make(fields[name] for name in Tuning._fields)
    if fields["digest"] != hashed(tuning):
        raise ValueError("it has changed since it was written")
    return tuning


def _misfit(tuning: Tuning, gpu_name: str) -> str | None:
    if tuning.gpu != gpu_name:
        return f"it is for {tuning.gpu!r}, and this is {gpu_name!r}"
    for package, installed in versions().items():
        if tuning.versions.get(package) != installed:
            return f"it is for {package} {tuning.versions.get(package)!r}, and this is {installed!r}"
    return None


def as_table(tunings: list[Tuning]) -> tiles.Table:
    return {
        "tiles": {tuning.shape: tuning.tiles for tuning in tunings if tuning.tiles},
        "beats": {tuning.shape: tuning.beats for tuning in tunings},
    }


def stored_table(gpu_name: str) -> tiles.Table:
    """It warns of each file that it passes over, unless another file serves that shape."""
    tunings = {}
    for path in sorted(folder().glob("*.json")):
        try:
            tunings[path] = _read(path)
        except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            logger.warning("Passing over %r, which is damaged (%r); delete it, and run snug tune.", str(path), error)
    table = as_table([tuning for tuning in tunings.values() if not _misfit(tuning, gpu_name)])
    for path, tuning in tunings.items():
        if tuning.shape not in table["beats"]:
            logger.warning("Passing over %r: %s. Run snug tune here.", str(path), _misfit(tuning, gpu_name))
    return table


def adopt_tuning(config: VllmConfig, device: torch.device) -> None:
    """Every rank calls it before its model is built. The first rank's disk decides, so they all choose alike."""
    table = as_table([])
    if has_flag(config) and current_platform.is_cuda():
        table = config.additional_config.get(TRIAL_KEY) or _table_of_the_first_rank(device)
    tiles.adopt(table)
    if table["beats"]:  # A win changes what torch.compile traces, and `additional_config` is in the key of its cache.
        config.additional_config[_WINS_KEY] = table["beats"]


def _table_of_the_first_rank(device: torch.device) -> tiles.Table:
    world = get_world_group()
    gpu_name = tiles.gpu_of(device).name
    own_table = stored_table(gpu_name) if world.is_first_rank else None
    ranks: list[Any] = [None] * world.world_size
    torch.distributed.all_gather_object(ranks, (gpu_name, own_table), group=world.cpu_group)
    first_name, table = ranks[0]
    if all(name == first_name for name, _ in ranks):
        return table
    if table["beats"] and world.is_first_rank:
        logger.warning("Passing over what snug tune has stored, because the ranks have GPUs of several kinds.")
    return as_table([])
