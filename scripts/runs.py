"""What the scripts that start servers and keep their results share."""

import json
import sys
from pathlib import Path
from typing import Any


def checkpoint(name: str) -> str:
    """A hub name, or a folder as a server finds it: servers start in the folder of their logs."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def resume(folder: Path, results: str, settings: dict[str, Any]) -> None:
    """Refuses a folder whose files, those that match `results`, came from other settings."""
    file, text = folder / "settings.json", json.dumps(settings, default=str)
    if any(folder.glob(results)) and not (file.exists() and file.read_text() == text):
        sys.exit(f"{folder} holds a run with other settings; give a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
