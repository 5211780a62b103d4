"""Everything that joins snug to vLLM's engine. vLLM enters at `plugin.py`.

A folder imports only from those below it:

    cli/             the `snug` command
    tuning/          checks, times and tunes the Triton kernels, for `snug tune`
    configuration/   hooks vLLM in every process, and applies the flag and the options to its configuration
    cpu/             the platform for a machine without a GPU
    cuda/            snug's mixins over vLLM's CUDA worker and runner
    handoff/         the prefill pool and the decode pool
    guard/           the cache guard's parts in the scheduler, the executor, the workers and the front ends
    hashing/         makes block hashes depend on the weights, the calibration and LoRA adapters
    loading/         checks a model as a worker loads it, applies its calibration, and logs the start-up message
    cache_format/    what `--kv-cache-dtype auto` means under the flag
    extend/          the means of extending vLLM, and the list of all that snug relies on
"""
