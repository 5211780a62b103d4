"""The guard's rules, as functions of tensors and plain values. Nothing here knows of vLLM.

    rules.py      what can be wrong with a block that a request reads
    geometry.py   where a cache group keeps each position, and which positions a step reads
    records.py    the tensors that the rules compare
    findings.py   how a kernel reports a broken rule
    tags/         the kernels that stamp what a step wrote, and check what it read
    checksums/    the kernels that sum the bytes of each slot as it is written, and later compare them

Each kernel is written three times: reference.py in plain torch, cpu.py in numba, and cuda.py with
cuda_kernels.py in Triton. Read the reference first. engine_ext/guard fills the records, and launches the kernels.
"""
