"""Everything that joins snug to vLLM's engine. vLLM enters at `plugin.py`.

extend/   wraps vLLM's configuration, and puts snug's mixins over vLLM's classes
loading/  checks a model as a worker loads it, applies its calibration, and logs the start-up message
hashing/  makes block hashes depend on the weights, the calibration and LoRA adapters
guard/    the cache guard's parts in the scheduler, the executor, the workers and the front ends
handoff/  the prefill pool and the decode pool
cpu/      the platform for a machine without a GPU
cli/      the `snug` command
"""
