"""How snug gets into an engine. Start at `wrappers.py`, which hooks vLLM in every process.

As vLLM builds a configuration, in this order:
    requested.py       whether the configuration has asked for snug
    configure.py       the steps before vLLM's own checks
    idle_options.py    refuses an option that would do nothing for this model
    cache_format.py    chooses the cache's format; fp8_trial.py and off_the_gpu.py ask vLLM's backends for it
    method_names.py    shows vLLM's checks a quantization method that they know
    class_choice.py    afterwards, chooses the mixins for the worker, the scheduler and the executor

Means of extending vLLM:
    subclasses.py      finds the subclass of a mixin and one of vLLM's classes, as in cuda_workers.py and cuda_runner.py
    replacing.py       wraps or replaces a function that has no hook
    outputs.py         wraps a step's output
    guard_alone.py     the quantization method `snug_guard`

For moving to a new vLLM:
    internals.py       all that snug relies on
    releases.py        all that differs between the supported releases
"""
