"""A simulated worker whose Mamba layers do read and write their blocks. It takes no drafts."""

from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from rig.simulation.worker import SimulatedWorker

_RUBBISH = -1


class StatefulWorker(SimulatedWorker):
    """A state is the hash of the tokens so far. Groups overlay the same bytes, as on a GPU."""

    misdirect = None  # Given the next checkpoint's offset and block, returns those that the layers get, or None.

    def initialize_from_config(self, kv_cache_config):
        groups = enumerate(kv_cache_config.kv_cache_groups)
        self.states = {index: group for index, group in groups if group.manager_cls is MambaManager}
        super().initialize_from_config(kv_cache_config)

    def align_checkpoints(self, scheduled, names):
        self.given = super().align_checkpoints(scheduled, names) or {}
        for rows in self.given.values():
            if self.misdirect is not None:
                row, checkpoint = rows.popitem()
                if changed := self.misdirect(*checkpoint):
                    rows[row] = changed
                self.misdirect = None
        return self.given

    def forward(self, requests, tables, slots):
        """Every request reads its state, and then each writes."""
        found = {}
        for nth, request in enumerate(requests):
            for index, group in self.states.items() if request.start else ():
                block = tables[index][nth, (request.start - 1) // group.block_size]
                found[nth, index] = self.blocks[index][0][block].flat[0]
        super().forward(requests, tables, slots)
        for (nth, _), state in found.items():
            requests[nth].wrong |= state != requests[nth].hashes[requests[nth].start - 1]
        for nth, request in enumerate(requests):
            for index, group in self.states.items():
                self._write(request, index, tables[index][nth, (request.end - 1) // group.block_size], request.end)
                if checkpoint := self.given.get(index, {}).get(nth):
                    offset, block = checkpoint
                    self._write(request, index, block, request.start + offset)

    def _write(self, request, group, block, tokens):
        for layer in self.blocks[group]:
            layer[block] = _RUBBISH if request.wrong else request.hashes[tokens - 1]
