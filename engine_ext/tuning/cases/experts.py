"""Work for the experts."""

from typing import Any, NamedTuple

import torch

from engine_ext.tuning.cases.tolerances import TENSOR_CORES, assert_close
from quant_methods.kernels.experts import cuda, reference
from quant_methods.kernels.experts.form import SWIGLU, Activation, Biases
from quant_methods.kernels.int4 import Int4
from quant_methods.kernels.linear.cuda_int4 import to_panels


class ExpertShape(NamedTuple):
    hidden: int
    intermediate: int
    experts: int
    topk: int
    group_size: int = 32
    activation: Activation = SWIGLU
    has_biases: bool = False

    @property
    def name(self) -> str:
        return cuda.shape_name(self.hidden, self.intermediate, self.group_size)


class Weights:
    """One layer's random experts. `int4` has w13 and w2 for the reference, and `panels` has them for the kernels."""

    def __init__(
        self, shape: ExpertShape, dtype: torch.dtype, device: torch.device | str, local: int | None = None
    ) -> None:
        """`local` is the number of experts on this rank, if that is not all of them."""
        self.shape = shape
        self.dtype = dtype
        self.device = device
        activation = shape.activation
        num_experts = local or shape.experts
        w13_rows = (2 if activation.is_gated else 1) * shape.intermediate
        w13 = self._random_int4(num_experts, w13_rows, shape.hidden)
        w2 = self._random_int4(num_experts, shape.hidden, shape.intermediate)
        self.int4 = (w13, w2)
        row_order = cuda.w13_row_order(w13_rows, activation, torch.device(device))
        self.panels = [to_panels(w13, row_order), to_panels(w2)]
        self.biases = self.panel_biases = None
        if shape.has_biases:
            self.biases = Biases(
                *(torch.randn(num_experts, n, device=device).to(dtype) for n in (w13_rows, shape.hidden))
            )
            self.panel_biases = self.biases._replace(w13=self.biases.w13[:, row_order])

    def _random_int4(self, num_experts: int, rows: int, columns: int) -> Int4:
        """The scales keep a product about as large as its inputs."""
        packed = torch.randint(256, (num_experts, rows, columns // 2), dtype=torch.uint8, device=self.device)
        scales = torch.randn(num_experts, rows, columns // self.shape.group_size, device=self.device)
        scales /= 4 * columns**0.5
        return Int4(packed.view(torch.int32), scales.to(self.dtype))


class ExpertsCase:
    """A batch, whose last `padding` tokens are padding.

    `fill` draws new inputs into the same tensors, as a step does before a graph is replayed.
    """

    def __init__(
        self, weights: Weights, tokens: int, tiling: Any, expert_map: torch.Tensor | None = None, padding: int = 0
    ) -> None:
        self.weights = weights
        self.tiling = tiling
        self.expert_map = expert_map
        self.padding = padding
        shape = weights.shape
        self.x = torch.empty(tokens, shape.hidden, dtype=weights.dtype, device=weights.device)
        self.topk_weights = self.x.new_empty(tokens, shape.topk, dtype=torch.float32)
        self.topk_ids = self.x.new_empty(tokens, shape.topk, dtype=torch.int32)
        self.out = torch.empty_like(self.x)
        self.activated = self.x.new_empty(tokens * shape.topk, shape.intermediate)
        self.expert_outputs = self.x.new_empty(tokens * shape.topk, shape.hidden)

    def fill(self) -> None:
        shape = self.weights.shape
        scores = torch.rand(len(self.x), shape.experts, device=self.x.device)
        idle_expert = int(torch.randint(shape.experts, ()))
        scores[:, idle_expert] = -1  # No token chooses it.
        chosen = scores.topk(shape.topk)
        self.topk_weights[:] = chosen.values
        self.topk_ids[:] = chosen.indices

        self.x.normal_()
        self.x[:, 0] *= 8  # An outlier, as real activations have.

        # NaN shows if a kernel reads padding, or reads what it has not written.
        first_padding = len(self.x) - self.padding
        self.x[first_padding:] = torch.nan
        self.topk_ids[first_padding:] = -1
        for tensor in (self.out, self.activated, self.expert_outputs):
            tensor.fill_(torch.nan)

    def launch(self) -> None:
        w13, w2 = self.weights.panels
        cuda.experts(
            self.x,
            self.topk_weights,
            self.topk_ids,
            w13,
            w2,
            self.expert_map,
            self.tiling,
            self.out,
            self.activated,
            self.expert_outputs,
            self.weights.shape.activation,
            self.weights.panel_biases,
        )

    def expected(self) -> torch.Tensor:
        w13, w2 = self.weights.int4
        layer = (w13, w2, self.expert_map, self.weights.shape.activation, self.weights.biases)
        return reference.experts(self.x.nan_to_num(), self.topk_weights, self.topk_ids, *layer)

    def check(self) -> None:
        assert_close(self.out, self.expected(), TENSOR_CORES)
