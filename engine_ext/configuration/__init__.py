"""How snug gets into an engine. Start at `wrappers.py`, which hooks vLLM in every process.

As vLLM builds a configuration, in this order:

    guard_alone.py     the quantization method `snug_guard`; quant_methods/config.py has `snug`
    configure.py       the steps before vLLM's own checks
    idle_options.py    refuses an option that would do nothing for this model
    method_names.py    shows vLLM's checks a quantization method that they know
    class_choice.py    afterwards, chooses the mixins for the worker, the scheduler and the executor
"""
