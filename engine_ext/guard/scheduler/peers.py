"""Under an external launcher, such as torchrun, each rank has a scheduler of its own. All must act alike."""

from collections.abc import Iterable

import torch
from vllm.distributed import get_tp_group

from engine_ext.guard.messages import Verdict


def share_verdicts(own_verdicts: Iterable[Verdict], step: int, request_ids: list[str]) -> list[Verdict]:
    """Every rank's verdict on this step. A sound step costs only one small all-reduce."""
    group = get_tp_group()
    own = next((verdict for verdict in own_verdicts if verdict.step == step), None)
    if own is not None:
        own = own._replace(rank=group.rank_in_group)

    num_alarms = torch.tensor(int(own is None or bool(own.violations or own.changed_tags)))
    torch.distributed.all_reduce(num_alarms, group=group.cpu_group)
    if own is not None and num_alarms == 0:
        return [own._replace(rank=rank) for rank in range(group.world_size)]

    replies: list = [None] * group.world_size
    torch.distributed.all_gather_object(replies, (own, request_ids), group=group.cpu_group)
    return [_with_our_ids(verdict, their_ids, request_ids) for verdict, their_ids in replies if verdict is not None]


def _with_our_ids(verdict: Verdict, their_ids: list[str], our_ids: list[str]) -> Verdict:
    """Ranks give a request different ids, but the same place in the step."""
    violations = []
    for violation in verdict.violations:
        place = their_ids.index(violation.request_id)
        violations.append(violation._replace(request_id=our_ids[place]))
    return verdict._replace(violations=violations)
