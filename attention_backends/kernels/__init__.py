"""Arithmetic on the cache. Nothing here imports vLLM.

gqa/, mla/          attention, and the cache write; triton_attention/ has the kernels that both launch on a GPU
int4/               the 4-bit cache: its format, its writes and its attention
indexer/            the positions that sparse MLA attends to
keys/               a calibration's transform of queries and keys
conversion/         blocks from one cache format to another, for a handoff
head_checksums/     a handoff's checksums
batch.py            the requests of a step
e4m3.py             the FP8 format in torch, and e4m3_triton.py in Triton
devices.py          picks an operation's kernels for a device
"""
