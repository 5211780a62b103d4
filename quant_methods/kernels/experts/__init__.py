"""A layer of routed experts. For each token x, the sum over its chosen experts of

    router_weight * w2 @ (silu(gate @ x) * (up @ x))

where `w13` holds an expert's gate rows and then its up rows. An assignment is one token's choice of one expert, and has
the number `token * topk + choice`.

- `reference`: the definition, with the tensors' shapes.
- `cpu`: in numba, for INT4, FP8 and unquantized weights.
- `cuda`: the launcher of the Triton kernels, for INT4 weights. The kernels are in `cuda_few`, for few tokens, and in
  `cuda_many`. `cuda_shared` has the steps that both take.
"""
