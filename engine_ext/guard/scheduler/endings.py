"""A request's ending counts only once its blocks have passed their last audit.

vLLM finishes the request and sends its last output as usual, but the front end holds that back. The scheduler
follows it with a clearance, or else with an error. The same serves a stop string: the front end finds it, holds its
output, and aborts the request.
"""

from dataclasses import dataclass
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.request import Request, RequestStatus

from engine_ext.guard.messages import BLOCK_FAILED, CLEARANCE_ID
from engine_ext.guard.metrics import ABORTED
from engine_ext.guard.scheduler.audits import Audits
from engine_ext.guard.scheduler.ledger import Ledger
from engine_ext.guard.scheduler.stops import StoppingScheduler

_ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


@dataclass(slots=True)
class _Ending:
    step: int  # Whose verdicts it waits for.
    is_withdrawn: bool = False


class EndingScheduler(StoppingScheduler):
    ledger: Ledger
    audits: Audits

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._endings: dict[Request, _Ending] = {}
        self._judged_step = -1  # The last whose verdicts have been acted on.
        # The requests that may end in any step that samples: those for one token or an embedding, as in a prefill pool,
        # and streaming sessions, whose turns the front end cannot hold back. Such a step audits them itself.
        self._brief_ids: set[str] = set()

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if self.requests.get(request.request_id) is request and (request.max_tokens == 1 or request.resumable):
            self._brief_ids.add(request.request_id)

    def _audit_last_steps(self, output: SchedulerOutput) -> None:
        for request_id in output.num_scheduled_tokens.keys() & self._brief_ids:
            self.audits.in_this_step(request_id, is_last=not self.requests[request_id].is_prefill_chunk)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        was_brief = request.request_id in self._brief_ids
        self._brief_ids.discard(request.request_id)
        if self.options.checksums:
            self.audits.at_the_end(request.request_id)
            is_audited = was_brief and request.status in _ANSWERED
            self._endings[request] = _Ending(self._judged_step if is_audited else self.ledger.update.step)
        return super()._free_request(request, *args, **kwargs)

    def has_requests(self) -> bool:
        """The engine goes on stepping, and a pause does not complete, until each audit has run and been judged."""
        return super().has_requests() or bool(self._endings) or self.ledger.update.before is not None

    def report_stop(self, request: Request, error: RequestError) -> None:
        super().report_stop(request, error)
        if request in self._endings:
            self._endings[request].is_withdrawn = True

    def _withdraw_unjudged(self, next_step: int) -> None:
        """vLLM drops the steps in flight when it recovers from a fault, and with them their audits."""
        for request, ending in self._endings.items():
            if self._judged_step < ending.step < next_step and not ending.is_withdrawn:
                self.guard_counts[ABORTED] += 1
                self.report_stop(request, BLOCK_FAILED)

    def _endings_of(self, request_ids: set[str]) -> list[Request]:
        """Those of these requests that have finished, and still await their clearance."""
        awaiting = (request for request, ending in self._endings.items() if not ending.is_withdrawn)
        return [request for request in awaiting if request.request_id in request_ids]

    def _emit_dropped_streaming_updates(self, outputs: dict[int, list[EngineCoreOutput]]) -> None:
        """vLLM calls it before a step's outputs and again after them, so a brief request is cleared at once."""
        super()._emit_dropped_streaming_updates(outputs)
        if not self._endings:
            return
        for request in [request for request, ending in self._endings.items() if ending.step <= self._judged_step]:
            ending = self._endings.pop(request)
            if not ending.is_withdrawn:
                outputs[request.client_index].append(EngineCoreOutput(CLEARANCE_ID, [], stop_reason=request.request_id))

    def set_pause_state(self, pause_state: PauseState) -> None:
        """The engine may go on to sleep, which preempts its requests and then unmaps their blocks."""
        super().set_pause_state(pause_state)
        if pause_state == PauseState.PAUSED_ALL:
            self.audits.of_all()

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        is_reset = super().reset_prefix_cache(*args, **kwargs)
        if is_reset and self.pause_state != PauseState.UNPAUSED:
            self.ledger.update.before = None  # It may never read the cache, which sleep unmaps.
        return is_reset
