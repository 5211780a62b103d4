"""When a request's blocks are audited, which is to compare every byte of them with its checksum.

    At a prefix hit       in the request's first step, so that changed bytes give no token
    At a release          before anything reuses the block: as a window moves on, at a preemption, and at the end
    In a last step        if the scheduler knows that it is the last, which spares the wait for the release's audit
    At a pause            since the engine may then sleep, and its blocks be lost
    In a scrub            every `scrub_seconds`, so that a long answer need not run to its end on a flipped bit

So no token leaves without a later audit of every block that it was computed from. That includes the blocks from which
another request has computed a hit or a stored block: their writer may still be running, on blocks that are not shared.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from time import monotonic

from vllm.utils.math_utils import cdiv

from engine_ext.guard.messages import Audit, BlockWork, int64_array
from engine_ext.guard.scheduler.holding import Holding
from engine_ext.guard.scheduler.ledger import Ledger
from quant_methods.options import Options


class Audits:
    def __init__(self, ledger: Ledger, options: Options) -> None:
        self._ledger = ledger
        with_slots = [group for group, geometry in ledger.groups.items() if not geometry.is_recurrent]
        self._groups = with_slots if options.checksums else []
        self._scrub_seconds = options.scrub_seconds
        self._next_scrubs: OrderedDict[Holding, float] = OrderedDict()  # The earliest comes first.
        self._unjudged: deque[tuple[int, Iterable[int]]] = deque()  # A step, and blocks whose bytes it reads.

    def _holdings_of(self, request_id: str) -> Iterator[Holding]:
        for group in self._groups:
            if (holding := self._ledger.live[group].get(request_id)) is not None:
                yield holding

    def _is_due(self, holding: Holding, end_index: int) -> bool:
        return holding.needs_audit and holding.group in self._groups and holding.num_released < end_index

    def _add(self, work: BlockWork, holding: Holding, end_index: int) -> None:
        audit = work.audits.get(holding.group)
        if audit is None:
            audit = work.audits[holding.group] = Audit(int64_array(), int64_array())
            self.await_verdict_on(audit.block_ids)  # The array grows until the step closes.
        audit.block_ids.extend(holding.block_ids[holding.num_released : end_index])
        audit.tags.extend(holding.tags[holding.num_released : end_index])
        holding.last_audit = self._ledger.update.step

    def _after_the_step(self, holding: Holding, end_index: int) -> None:
        if self._is_due(holding, end_index):
            self._add(self._ledger.update.work_after(), holding, end_index)

    def admit(self, holding: Holding, num_cached_tokens: int) -> None:
        """The hit is audited after the forward pass, in which another request may still be filling its blocks."""
        self._after_the_step(holding, holding.num_inherited)
        self.of_writers(holding, holding.hit_writers, num_cached_tokens)
        if holding.group in self._groups:
            self._next_scrubs[holding] = monotonic() + self._scrub_seconds

    def of_writers(self, reader: Holding, writer_ids: Iterable[str | None], end: int) -> None:
        """The blocks before position `end` that these requests hold, unless the reader holds the very same."""
        for writer_id in writer_ids:
            if writer_id is None or writer_id == reader.request_id:
                continue
            for holding in self._holdings_of(writer_id):
                end_index = min(cdiv(end, self._ledger.groups[holding.group].span), len(holding.tags))
                held = slice(holding.num_released, end_index)
                readers_own = self._ledger.live[holding.group].get(reader.request_id)
                if readers_own is None or readers_own.tags[held] != holding.tags[held]:
                    self._after_the_step(holding, end_index)
            reader.last_audit = self._ledger.update.step

    def at_the_end(self, request_id: str) -> None:
        """The request has finished. A connector may keep its blocks for long, so this does not wait for the release."""
        for holding in self._holdings_of(request_id):
            self.before_the_step(holding, len(holding.block_ids))
            holding.needs_audit = False

    def in_this_step(self, request_id: str, is_last: bool) -> None:
        """For a scheduled request, of which the scheduler can tell whether this step may end its answer."""
        for holding in self._holdings_of(request_id):
            holding.needs_audit = True
            if is_last:
                self._after_the_step(holding, len(holding.block_ids))
                holding.needs_audit = False

    def before_the_step(self, holding: Holding, end_index: int) -> None:
        if self._is_due(holding, end_index):
            self._add(self._ledger.update.work_before(), holding, end_index)

    def of_all(self) -> None:
        for holding in self._next_scrubs:
            self.before_the_step(holding, len(holding.block_ids))

    def for_the_last_time(self, request_id: str, end: int) -> None:
        """The blocks before position `end`. The others are known to be bad, and are not held against it again."""
        for holding in self._holdings_of(request_id):
            self.before_the_step(holding, min(end // self._ledger.groups[holding.group].span, len(holding.tags)))
            holding.needs_audit = False

    def scrub(self) -> None:
        """Adds the requests whose time has come."""
        now = monotonic()
        due = []
        for holding, next_scrub in self._next_scrubs.items():
            if next_scrub > now:
                break
            due.append(holding)
        for holding in due:
            self._after_the_step(holding, len(holding.block_ids))
            self._next_scrubs[holding] = now + self._scrub_seconds
            self._next_scrubs.move_to_end(holding)

    def await_verdict_on(self, block_ids: Iterable[int]) -> None:
        """The open step will read these blocks' bytes, whether or not a request still holds them by then."""
        self._unjudged.append((self._ledger.update.step, block_ids))

    def unjudged_blocks(self) -> Iterable[int]:
        """The id of each block that still awaits a verdict, once."""
        return dict.fromkeys(block_id for _, block_ids in self._unjudged for block_id in block_ids)

    def settle(self, step: int) -> None:
        """Every verdict up to this step is in."""
        while self._unjudged and self._unjudged[0][0] <= step:
            self._unjudged.popleft()

    def forget(self, holding: Holding) -> None:
        self._next_scrubs.pop(holding, None)
