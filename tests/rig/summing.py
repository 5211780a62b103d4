"""An IO processor plugin, whose one result is the sum of all its prompts' embeddings."""

from vllm import PoolingParams
from vllm.plugins.io_processors.interface import IOProcessor


class Summing(IOProcessor):
    def parse_data(self, data):
        return data

    def merge_pooling_params(self, params=None):
        return PoolingParams(task="embed")

    def pre_process(self, prompt, request_id=None, **kwargs):
        return prompt

    def post_process(self, model_output, request_id=None, **kwargs):
        return sum(float(output.outputs.data.sum()) for output in model_output)


def register():
    return "rig.summing.Summing"


def install(folder):
    """As a package in `folder`, which the caller puts on the path."""
    (package := folder / "summing-0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: summing\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[vllm.io_processor_plugins]\nsumming = rig.summing:register\n")
