"""Matrix products.

On the CPU, each format of weights has a `grouped_linear(x, x_rows, row_starts, weight, out)`, which multiplies runs of
rows by different matrices:

    out[i] = weight[m] @ x[x_rows[i]]    for row_starts[m] <= i < row_starts[m + 1]

    x       [any, depth]
    weight  [matrices, width, depth], or the same in its format's own layout
    out     [len(x_rows), width], in float32 unless the function says otherwise

In those modules a row is a row of `out`. A column is a column of `out`, and so a row of a matrix of weights. A task is
a few columns of one matrix, and is what a thread claims. A tile is the rows and columns whose sums are in registers.

- `cpu`: unquantized weights. It passes BF16 on to `cpu_bf16` or `cpu_amx` if the processor has their instructions.
- `cpu_fp8` and `cpu_mxfp4`: weights in those formats.
- `cpu_int4`: INT4 weights. It passes many rows on to `cpu_amx` likewise.
- `cuda_int4`: the INT4 product inside the experts' Triton kernels, and the layout that it reads.
"""
