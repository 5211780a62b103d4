"""The methods that layers get on the CPU. They belong to the CPU platform, so the plugin registers them here.

They are given by dotted path, so that only a worker on the CPU imports them.
"""

from typing import Literal

from vllm.utils.import_utils import resolve_obj_by_qualname

MethodKind = Literal["int4_experts", "fp8_experts", "fp8_linear"]

_dotted_paths: dict[MethodKind, str] = {}


def register_cpu_method(kind: MethodKind, dotted_path: str) -> None:
    _dotted_paths[kind] = dotted_path


def cpu_method_class(kind: MethodKind) -> type:
    assert kind in _dotted_paths, f"the plugin has registered no CPU method for {kind}"
    return resolve_obj_by_qualname(_dotted_paths[kind])
