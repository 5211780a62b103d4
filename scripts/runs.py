"""For the scripts that start servers, and keep their results in a folder so that a rerun can go on from there."""

import json
import sys
from pathlib import Path
from typing import Any


def checkpoint(name: str) -> str:
    """A hub name as it is, or a folder as an absolute path, because a server starts in the folder of its log."""
    path = Path(name)
    return str(path.resolve()) if path.exists() else name


def resume(folder: Path, results_glob: str, settings: dict[str, Any]) -> None:
    """Records the settings in the folder, and exits if it holds results that came from other settings."""
    settings_file = folder / "settings.json"
    text = json.dumps(settings, default=str)
    has_results = any(folder.glob(results_glob))
    has_same_settings = settings_file.exists() and settings_file.read_text() == text
    if has_results and not has_same_settings:
        sys.exit(f"{folder} holds a run with other settings; give a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    settings_file.write_text(text)
