"""Under an external launcher, such as torchrun, each rank has a scheduler of its own. All must act alike."""

from collections.abc import Iterable

import torch
from vllm.distributed import get_tp_group

from engine_ext.guard.messages import Verdict


def share_verdicts(own: Iterable[Verdict], step: int, request_ids: list[str]) -> list[Verdict]:
    """Ranks give a request different ids, so it travels as its place in the step."""
    group = get_tp_group()
    verdict = next((found._replace(rank=group.rank_in_group) for found in own if found.step == step), None)
    alarm = torch.tensor(int(verdict is None or bool(verdict.violations)))
    torch.distributed.all_reduce(alarm, group=group.cpu_group)
    if verdict is not None and not alarm:
        return [verdict._replace(rank=rank) for rank in range(group.world_size)]
    replies: list = [None] * group.world_size
    torch.distributed.all_gather_object(replies, (verdict, request_ids), group=group.cpu_group)
    return [
        found._replace(
            violations=[one._replace(request_id=request_ids[theirs.index(one.request_id)]) for one in found.violations]
        )
        for found, theirs in replies
        if found is not None
    ]
