"""Stands in for a GQA layer while an engine fits its cache: attention in plain torch, which needs no cache."""

import math

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from attention_backends.calibrated import may_centre, soft_cap_of
from quant_methods.offline.calibration.file import LayerCalibration
from quant_methods.offline.calibration.keys import KeyTransformFitter


class ObservedAttention:
    """It takes sequences of one length, one after another, each in as many steps as the caller likes.

    A key head's fit needs all of its query heads, which several ranks may hold. So the tensor parallel ranks gather
    their heads, and take the layers in turn.
    """

    def __init__(self, layer: Attention, sequence_length: int, total_num_kv_heads: int) -> None:
        self.layer = layer
        self.index = extract_layer_index(layer.layer_name)
        self._ranks = get_tp_group()
        self.fits_here = self.index % self._ranks.world_size == self._ranks.rank_in_group
        self._fitter = KeyTransformFitter(may_centre(layer))
        self._visible = _causal_mask(sequence_length, layer.sliding_window)
        # Only where each rank has one key head may several ranks hold the same.
        self._num_copies = max(self._ranks.world_size // total_num_kv_heads, 1) if layer.num_kv_heads == 1 else 1
        # These have the present sequence's steps so far, each as [tokens, heads, head size].
        self._queries: list[torch.Tensor] = []
        self._keys: list[torch.Tensor] = []
        self._values: list[torch.Tensor] = []

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        output_shape: torch.Size | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """As `Attention.forward`."""
        layer = self.layer
        # The model may reuse its tensors' memory.
        self._queries.append(query.reshape(-1, layer.num_heads, layer.head_size).clone())
        self._keys.append(key.reshape(-1, layer.num_kv_heads, layer.head_size).clone())
        self._values.append(value.reshape(-1, layer.num_kv_heads, layer.head_size_v).clone())
        keys = torch.cat(self._keys)
        values = torch.cat(self._values)
        output = self._attend(self._queries[-1], keys, values).to(output_dtype or query.dtype)
        if len(keys) == len(self._visible):
            self._finish_sequence(torch.cat(self._queries), keys, values)
        return output.reshape(-1, output_shape[-1] if output_shape else layer.num_heads * layer.head_size_v)

    def _attend(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """The queries are those of the last tokens. The result is [tokens, key heads, group, head size]."""
        layer = self.layer
        num_keys = len(keys)
        grouped = query.float().unflatten(1, (layer.num_kv_heads, -1))
        scores = torch.einsum("qhgd,khd->qhgk", grouped, keys.float()) * layer.impl.scale
        soft_cap = soft_cap_of(layer)
        if soft_cap is not None:
            scores = soft_cap * torch.tanh(scores / soft_cap)
        visible = self._visible[num_keys - len(query) : num_keys, :num_keys].to(scores.device)
        scores.masked_fill_(~visible[:, None, None], -math.inf)
        log_total = scores.logsumexp(-1)
        if layer.has_sink:  # A sink is one more score for each head, with no value.
            log_total = torch.logaddexp(log_total, layer.impl.sinks.float().view(layer.num_kv_heads, -1))
        probabilities = (scores - log_total[..., None]).exp_()
        probabilities.masked_fill_(probabilities < 1e-9, 0)  # A CPU is slow with subnormal numbers.
        return torch.einsum("qhgk,khd->qhgd", probabilities, values.float())

    def _finish_sequence(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        self._queries.clear()
        self._keys.clear()
        self._values.clear()
        # From here on they are [heads, tokens, head size], with every rank's heads.
        queries, keys, values = (self._ranks.all_gather(part, 1).transpose(0, 1) for part in (queries, keys, values))
        if self.fits_here:
            distinct = slice(None, None, self._num_copies)
            visible = self._visible.to(keys.device)
            self._fitter.add(queries, keys[distinct], values[distinct], visible, self.layer.impl.scale)

    def fit(self) -> LayerCalibration:
        return self._fitter.fit()


def _causal_mask(length: int, window: int | None) -> torch.Tensor:
    """Whether each token sees each other, as [tokens, tokens]."""
    visible = torch.ones(length, length, dtype=torch.bool).tril()
    return visible.triu(1 - window) if window else visible
