"""The worker's half of the guard. Start at worker.py.

runner.py           keeps the tensors that attention is given
device_records.py   the records on the device, and how an `Update` changes them
inspector.py        launches a step's kernels, in order
block_work.py       takes in loaded blocks, and audits whole ones
verdict.py          turns their findings into a `Verdict`
checkpoints.py      the owner rule for Mamba states outside the block table
layers.py           the cache tensors that checksums cover
replies.py          keeps a pipeline stage from waiting for its verdict
gaps.py             what is left unchecked, for the start-up message
self_test.py        shows at start-up that the kernels work on this device
"""
