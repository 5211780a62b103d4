"""Runs the commands behind the figures, and keeps what each printed, so that a rerun goes on where it stopped."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cpu_benchmark import CLONE, MODEL, SCRIPTS

_SNUG = Path(sys.executable).with_name("snug")
TEXTS = CLONE / "build" / "texts"


@dataclass
class Run:
    folder: Path
    num_runs: int  # Of each comparison of speed that takes turns between processes.
    gsm8k: Path | None

    def output_of(self, name: str, *command: object, **variables: str) -> str:
        """What the command prints. It runs only if the folder has nothing under that name."""
        file = self.folder / f"{name}.txt"
        if not file.exists():
            words = list(map(str, command))
            print(f"$ {shlex.join(words)}", file=sys.stderr)
            environment = os.environ | {"VLLM_LOGGING_STREAM": "ext://sys.stderr"} | variables
            result = subprocess.run(words, cwd=CLONE, env=environment, stdout=subprocess.PIPE, encoding="utf-8")
            if result.returncode != 0:
                sys.exit(f"{result.stdout}\nThis failed: {shlex.join(words)}")
            file.write_text(result.stdout, "utf-8")
        return file.read_text("utf-8")

    def script(self, name: str, script: str, *arguments: object, **variables: str) -> str:
        return self.output_of(name, sys.executable, SCRIPTS / f"{script}.py", *arguments, **variables)

    def json_of(self, name: str, script: str, *arguments: object, **variables: str) -> Any:
        return json.loads(self.script(name, script, *arguments, **variables))

    def snug(self, name: str, *arguments: object) -> Any:
        return json.loads(self.output_of(name, _SNUG, *arguments, "--json"))

    def tests(self, name: str, *selection: str) -> str:
        """What these tests print, once they have passed."""
        return self.output_of(name, sys.executable, "-m", "pytest", "-q", "-rP", "--show-capture=stdout", *selection)

    def text(self, file_name: str) -> Path:
        self.script("texts", "make_texts")
        return TEXTS / file_name

    def evaluation(self, name: str, rows: str, *flags: object, model: object = MODEL, text: str = "jsonl") -> Any:
        """The results of `snug eval`, by row."""
        data = self.text(f"held-out.{text}")
        return self.snug(name, "eval", model, "--data", data, "--rows", rows, *flags)["results"]
