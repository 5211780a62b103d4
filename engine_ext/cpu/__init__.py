"""The platform for a machine without a GPU, on which vLLM's official CUDA wheel runs with snug's CPU kernels.

lost_gpu.py          decides whether the CPU may stand in at all
platform.py          the platform class: its defaults, its attention backends and what it refuses
worker.py            the worker; extended_workers.py and extended_runner.py put snug's mixins over it and its runner
layers/              the layers of a model, on the kernels in kernels/ and in the other two packages
operations/          the runner's and the sampler's operations, which vLLM's own CPU build would compile
graphs.py            replays small steps of decode, from a recording that recording.py takes
elementwise.py       quicker sums and products, for those replays
communicator.py      collectives between ranks
nixl.py              keeps NIXL from spinning
"""
