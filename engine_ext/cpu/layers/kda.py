"""Kimi Delta Attention on snug's CPU kernel: the gated delta rule, with a decay for each key channel."""

from typing import Any

import torch
from torch.nn import functional

from engine_ext.cpu.layers.recurrent import OnCpuRecurrence


class OnCpuKda(OnCpuRecurrence):
    A_log: Any
    dt_bias: Any

    def attend(
        self, qkv: torch.Tensor, gate: torch.Tensor, beta: torch.Tensor, lower_bound: float | None, out: torch.Tensor
    ) -> None:
        """`gate` and `out` are [tokens, heads, head size]. `lower_bound` is that of the decay's logarithm."""
        sequences = self.sequences()
        if sequences is None:
            out.zero_()
            return
        gate = gate.float() + self.dt_bias.view(gate.shape[1:])
        rate = self.A_log.view(-1, 1).exp()
        log_decay = -rate * functional.softplus(gate) if lower_bound is None else lower_bound * (rate * gate).sigmoid()
        out.copy_(self.apply_delta_rule(qkv, log_decay, beta.float().sigmoid(), sequences))
