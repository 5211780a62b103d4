"""The ledger over vLLM's real cache manager, for a hybrid model, where a hit can end inside a block."""

from collections import Counter

import pytest
import torch
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.request import Request

from attention_backends.guard.findings import CLEAN, CODE, decode
from attention_backends.guard.geometry import Geometry
from attention_backends.guard.records import GroupInputs
from attention_backends.guard.rules import Rule
from engine_ext.guard.scheduler.allocation import watch
from engine_ext.guard.scheduler.audits import Audits
from engine_ext.guard.scheduler.ledger import Ledger
from engine_ext.guard.scheduler.loads import Loads
from engine_ext.guard.scheduler.taint import spread
from engine_ext.guard.worker.inspector import Inspector
from quant_methods.options import Options

BLOCK, HASHED, BLOCKS = 32, 8, 24


class Cache:
    def __init__(self):
        init_none_hash(sha256)
        attention = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.bfloat16)
        state = MambaSpec(block_size=BLOCK, shapes=((512,),), dtypes=(torch.bfloat16,))
        layers = (
            FullAttentionManager.layer_config(attention),
            MambaManager.layer_config(state, enable_prefix_caching=True),
        )
        config = KVCacheConfig(BLOCKS, [], [KVCacheGroup.from_layers({str(i): c}) for i, c in enumerate(layers)])
        self.manager = KVCacheManager(config, max_model_len=128, scheduler_block_size=BLOCK, hash_block_size=HASHED)
        self.ledger, self.requests = Ledger(BLOCKS, {0: Geometry(BLOCK)}), {}
        self.inspector = Inspector(
            {0: Geometry(BLOCK)}, {0: 4}, BLOCKS, num_rows=1, device=torch.device("cpu"), layers={}
        )
        audits = Audits(self.ledger, Options(checksums=False))
        loads = Loads(self.ledger, audits, None, Counter(), connector_verifies=False)
        (self.tagging,) = watch(self.manager, self.requests, self.ledger, audits, loads, races=None)

    def prefill(self, name, tokens, ends):
        """Run a prompt in chunks. Returns the tokens that it found cached, and its last step's verdict."""
        request = Request(name, tokens, SamplingParams(), None, block_hasher=get_request_block_hasher(HASHED, sha256))
        self.requests[name] = request
        self.manager.new_step_starts()
        blocks, cached, _ = self.manager.get_computed_blocks(request)
        start, hit = cached, {"num_new_computed_tokens": cached, "new_computed_blocks": blocks}
        for end in ends:
            self.manager.new_step_starts()
            assert self.manager.allocate_slots(request, end - start, **hit) is not None
            if hit:
                self.tagging.note_admitted(name, cached)
            else:
                self.tagging.note_new_blocks([name])
            table, ids = torch.tensor(self.manager.get_block_ids(name)[:1]).int(), torch.tensor([tokens]).int()
            positions, bounds = torch.arange(start, end), torch.tensor([0, end - start]).int()
            slots = table[0, positions // BLOCK] * BLOCK + positions % BLOCK
            inputs = GroupInputs(
                torch.tensor([0]), bounds, torch.tensor([end]).int(), ids[0, start:end], ids, table, slots
            )
            update = self.ledger.close_step()
            inspection = self.inspector.prepare(update, {name: 0}, {0: inputs})
            self.inspector.run(update, inspection)
            code = int(inspection.findings[0, CODE])
            request.num_computed_tokens = start = end
            hit = {}
        return cached, code


@pytest.fixture
def cache():
    cache = Cache()
    assert cache.prefill("first", list(range(43)), (32, 40, 43)) == (0, CLEAN)
    return cache


def test_copy_on_write_raises_no_alarm(cache):
    assert cache.prefill("second", [*range(41), 7, 7, 7], (44,)) == (40, CLEAN)
    first, second = (cache.manager.get_block_ids(name)[0] for name in cache.requests)
    assert (first[0] == second[0], first[1] == second[1]) == (True, False)


def test_hit_that_the_state_cuts_short_inside_a_full_block_raises_no_alarm(cache):
    """Attention finds the second request's two whole blocks, but the only state is at the first request's 40."""
    tokens = [*range(41), *range(100, 130)]
    cache.prefill("second", tokens, (71,))
    assert cache.prefill("third", [*tokens[:64], 7, 7], (66,)) == (40, CLEAN)


def test_copy_of_an_unwritten_slot_is_still_unwritten(cache):
    cache.inspector.records.stamps[cache.manager.get_block_ids("first")[0][1], 3] = 0
    _, code = cache.prefill("second", [*range(41), 7, 7, 7], (44,))
    assert decode(code)[:2] == (BLOCK + 3, Rule.STAMP)


def test_taint_reaches_a_copy_of_a_tainted_block(cache):
    cache.prefill("second", [*range(41), 7, 7, 7], (44,))
    cache.prefill("unrelated", list(range(50, 70)), (20,))
    assert spread(cache.ledger, {"first": 36}) == {"first": 36, "second": BLOCK}


def test_block_granted_twice_in_a_step_belongs_to_the_later_request(cache):
    request = Request("undone", [9] * 5, SamplingParams(), None)
    (blocks, _) = cache.manager.allocate_slots(request, 5).get_block_ids()
    cache.manager.free(request)
    assert cache.prefill("second", list(range(50, 70)), (20,)) == (0, CLEAN)
    assert set(blocks) <= {block for group in cache.manager.get_block_ids("second") for block in group}
