"""The drill's faults, at the sizes of the tiny models."""

import torch
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from engine_ext.cli.drill import faults
from engine_ext.cli.drill.damage import change_bytes, set_table_entry

from rig.engines import BLOCK_SIZE

PROMPTS = {name: faults.prompt_of(name, BLOCK_SIZE) for name in faults.NAMES}


def flip_a_bit_in(layer, traffic):
    """Through the tensor that the layer itself reads, which the drill and the guard do not go by."""

    def flip(worker, block):
        cache = worker.vllm_config.compilation_config.static_forward_context[layer].kv_cache[block].view(torch.uint8)
        cache[(-1,) * cache.ndim] ^= 1

    _, blocks = faults.about_to_hit(traffic)
    yield
    traffic.engine.collective_rpc(flip, args=(blocks[0],))


FAULTY_SEED, LASTING_SEED, FLIPPED_SEED = 666, 667, 777
FAULTY_TEXT, FAULTY_TOKEN = "<issue_closed>", 10  # In the tokenizer of SmolLM2.
_STOCK_WORKER = (
    "engine_ext.cpu.worker.SnugCpuWorker" if current_platform.is_cpu() else "vllm.v1.worker.gpu_worker.Worker"
)
StockWorker = resolve_obj_by_qualname(_STOCK_WORKER)


class FaultyWorker(StockWorker):
    """For a server: a request with the faulty seed has its first block replaced by the null block after three tokens.

    With the lasting seed, that happens in every step of decode from then on. For a route that takes no seed, it
    happens at once to a prompt that holds the faulty token. With the flipped seed, a bit of that block flips instead.
    """

    def execute_model(self, scheduler_output):
        new, cached = scheduler_output.scheduled_new_reqs, scheduler_output.scheduled_cached_reqs
        for request in new:
            if FAULTY_TOKEN in request.prompt_token_ids:
                request.block_ids = tuple([0, *blocks[1:]] for blocks in request.block_ids)
        seeds = vars(self).setdefault("seeds", {})
        seeds |= {request.req_id: request.sampling_params.seed for request in new if request.sampling_params}
        first_blocks = vars(self).setdefault("first_blocks", {})
        first_blocks |= {request.req_id: request.block_ids[0][0] for request in new}
        for request_id, produced in zip(cached.req_ids, cached.num_output_tokens, strict=True):
            if (seeds.get(request_id), produced) == (FLIPPED_SEED, 3):
                change_bytes(self, "flipped", 0, first_blocks[request_id], 0)
            if (seeds.get(request_id), produced) == (FAULTY_SEED, 3) or (
                seeds.get(request_id) == LASTING_SEED and produced >= 3
            ):
                set_table_entry(self, request_id, 0, 0, 0)
        return super().execute_model(scheduler_output)
