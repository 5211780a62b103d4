"""The settings that `snug eval` measures. Each gets an engine of its own."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from engine_ext.cli.configs import read_config
from quant_methods.formats import source_of
from quant_methods.options import NAME

if TYPE_CHECKING:
    from quant_methods.offline.checkpoint.weights import Weights

REFERENCE = "reference"
# A row is named for the part that it rounds. Without a prefix, it has that part as the flag alone does.
_PARTS = ("cache", "experts", "both")
PLAIN_PREFIX = "plain_"  # Nothing is fitted and no layer is kept. These rows are measured only on request.
CALIBRATED_PREFIX = "calibrated_"  # With the files of --compressed and --calibration.
ROWS = [REFERENCE, *(prefix + part for prefix in (PLAIN_PREFIX, "", CALIBRATED_PREFIX) for part in _PARTS)]


class Setting(NamedTuple):
    model: str
    rounds_cache: bool = False  # Otherwise the cache has 16 bits.
    # These are the options of those names.
    experts: str = "keep"
    calibration: str = "off"

    @property
    def int4_experts(self) -> bool:
        return self.experts != "keep"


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
    return has_experts and source_of(weights.quantization).kind in ("unquantized", "fp8")


def checked_settings(
    model: str, revision: str | None, compressed: str | None, calibration: Path | None
) -> tuple[dict[str, Setting], str]:
    """The settings that can be measured, and the digest of the weights. Every file is checked here."""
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
    return _settings(model, _has_experts_to_round(weights), compressed, calibration), identity.digest


def _settings(model: str, has_experts: bool, compressed: str | None, calibration: Path | None) -> dict[str, Setting]:
    settings = {
        REFERENCE: Setting(model),
        "plain_cache": Setting(model, rounds_cache=True),
        "cache": Setting(model, rounds_cache=True, calibration="auto"),
    }
    if has_experts:
        settings["plain_experts"] = Setting(model, experts="int4")
        settings["plain_both"] = Setting(model, rounds_cache=True, experts="int4")
        settings["experts"] = Setting(model, experts="auto")
        settings["both"] = Setting(model, rounds_cache=True, experts="auto", calibration="auto")
    if calibration:
        settings["calibrated_cache"] = Setting(model, rounds_cache=True, calibration=str(calibration))
    if compressed:
        settings["calibrated_experts"] = Setting(compressed, experts="auto")
    if has_experts and (compressed or calibration):
        settings["calibrated_both"] = Setting(
            compressed or model, rounds_cache=True, experts="auto", calibration=str(calibration or "auto")
        )
    return settings


def chosen_rows(settings: dict[str, Setting], names: list[str] | None) -> dict[str, Setting]:
    """`names` are those of --rows. The result is in the order of `ROWS`, so a row follows those it is compared with."""
    if names is None:
        names = [name for name in settings if not name.startswith(PLAIN_PREFIX)]
    for name in names:
        if name not in settings:
            raise ValueError(
                f"The row {name} needs experts that are not INT4 yet, --compressed or a calibration; "
                f"here --rows can have {', '.join(settings)}."
            )
    return {name: settings[name] for name in ROWS if name == REFERENCE or name in names}


def part_of(name: str) -> str:
    return name.removeprefix(PLAIN_PREFIX).removeprefix(CALIBRATED_PREFIX)
