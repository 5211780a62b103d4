"""Keeps a fit under vLLM's cache folder, as a calibration file, for later starts and the node's other engines."""

from pathlib import Path
from typing import Any

from filelock import FileLock
from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger

from engine_ext.loading.fit.choice import VERSION
from engine_ext.loading.identity import hashed, settings_of, source_of_weights, weight_files
from quant_methods.offline.calibration.file import Calibration, LayerCalibration, read_calibration
from quant_methods.offline.checkpoint.digest import file_state
from quant_methods.offline.checkpoint.fingerprint import fingerprint
from quant_methods.offline.checkpoint.identity import Identity
from quant_methods.options import Options

logger = init_logger("vllm.snug")


class KeptFit:
    """The place of one model's fit. Only the engine's first rank uses it."""

    def __init__(self, config: VllmConfig, options: Options) -> None:
        self._config = config
        self._rounding = (options.experts, options.group_size)
        self._files = weight_files(config)
        # Pools compare their weights' digests anyway, and by those a compressed checkpoint shares its source's fit.
        # Any other engine goes by its files' dates, because a digest would read the whole checkpoint again.
        self._identity = None if options.role == "both" else source_of_weights(config)
        self._path = self._find_path()

    def _find_path(self) -> Path | None:
        """None for weights whose changes snug cannot see, such as those in an object store."""
        weights: list[Any]
        if self._identity is not None:
            weights = list(self._identity)
        elif self._files is not None:
            # The rounding changes a fit a little. With it here, two replicas agree whatever their nodes ran before.
            weights = [sorted(file_state(Path(file)) for file in self._files), self._rounding]
        else:
            return None
        model = self._config.model_config
        # Two implementations of one model may order a head's channels differently.
        name = hashed(
            [VERSION, weights, settings_of(self._config), model.max_model_len, model.using_transformers_backend()]
        )
        return Path(envs.VLLM_CACHE_ROOT) / "snug" / "fits" / f"{name}.safetensors"

    def read(self) -> Calibration | None:
        """None if there is none, or if it is damaged. It is then made again."""
        if self._path is None:
            return None
        try:
            return read_calibration(self._path)
        except ValueError:
            return None

    def keep(self, layers: dict[int, LayerCalibration]) -> Calibration:
        """Returns the fit to use. If another engine has kept one meanwhile, it is that one, so that the two agree."""
        identity = self._identity or Identity(fingerprint(self._files) if self._files else "")
        fit = Calibration(Path(self._config.model_config.model).name, identity.fingerprint, layers, identity.digest)
        if self._path is None:
            return fit
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._path.with_suffix(".lock")):
                earlier = self.read()
                if earlier is not None:
                    return earlier
                unfinished = self._path.with_suffix(".partial")
                fit.write(unfinished)
                unfinished.replace(self._path)
        except OSError as error:
            logger.warning(
                "Every start will fit the cache again (%s); set VLLM_CACHE_ROOT to a writable folder.", error
            )
        return fit
