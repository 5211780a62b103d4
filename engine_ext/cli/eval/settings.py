"""The settings that `snug eval` measures. Each gets an engine of its own."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from engine_ext.cli.configs import read_config
from quant_methods.formats import source_of
from quant_methods.options import NAME

if TYPE_CHECKING:
    from quant_methods.offline.checkpoint.weights import Weights

REFERENCE = "reference"
CALIBRATED_PREFIX = "calibrated_"  # A setting whose name has it is also compared with the one whose name lacks it.


class Setting(NamedTuple):
    model: str
    int4_experts: bool = False  # Otherwise the experts stay as the checkpoint has them.
    fp8_cache: bool = False  # Otherwise the cache has 16 bits.
    calibration: str = "off"  # This is the option of that name.


class Skipped(NamedTuple):
    """The engine would not apply the setting, which would then seem to cost nothing."""

    reason: str


def _whole_weights(model: str, revision: str | None = None) -> "Weights":
    from quant_methods.offline.checkpoint.completeness import require_whole
    from quant_methods.offline.checkpoint.shards import Shards
    from quant_methods.offline.checkpoint.weights import Weights

    config = read_config(model, revision)
    weights = Weights(Shards(model, revision), config)
    require_whole(weights)
    return weights


def _has_experts_to_round(weights: "Weights") -> bool:
    # An engine also rounds experts in layouts that the offline tools do not know.
    has_experts = bool(weights.expert_tensors) or any(".experts." in name for name in weights.shards.tensors)
    return has_experts and source_of(weights.quantization).kind != "int4"


def checked_settings(
    model: str, revision: str | None, compressed: str | None, calibration: Path | None
) -> dict[str, Setting]:
    """The settings by name, in the order in which they run. Every file is checked here, before the first engine."""
    from quant_methods.offline.calibration.file import IN_CHECKPOINT, read_calibration

    weights = _whole_weights(model, revision)
    if NAME in weights.config:
        raise ValueError(f"{model} is compressed already; give its source, and --compressed {model}.")
    identity = weights.identity()

    def made_elsewhere(path: object) -> ValueError:
        return ValueError(f"snug did not make {path} from {model}; give the checkpoint that it came from.")

    if compressed:
        compressed_weights = _whole_weights(compressed)
        if NAME not in compressed_weights.config or not compressed_weights.identity().matches(identity):
            raise made_elsewhere(compressed)
        own_calibration = compressed_weights.shards.folder / IN_CHECKPOINT
        if calibration is None and own_calibration.exists():
            calibration = own_calibration
    if calibration and not read_calibration(calibration).weights.matches(identity):
        raise made_elsewhere(calibration)
    return _settings(model, _has_experts_to_round(weights), compressed, calibration)


def _settings(model: str, has_experts: bool, compressed: str | None, calibration: Path | None) -> dict[str, Setting]:
    settings = {REFERENCE: Setting(model), "cache": Setting(model, fp8_cache=True)}
    if has_experts:
        settings["experts"] = Setting(model, int4_experts=True)
        settings["both"] = Setting(model, int4_experts=True, fp8_cache=True)
    if calibration:
        settings["calibrated_cache"] = Setting(model, fp8_cache=True, calibration=str(calibration))
    if compressed:
        settings["calibrated_experts"] = Setting(compressed, int4_experts=True)
    if has_experts and (compressed or calibration):
        settings["calibrated_both"] = Setting(
            compressed or model, int4_experts=True, fp8_cache=True, calibration=str(calibration or "off")
        )
    return settings
