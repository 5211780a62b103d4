"""The operations that vLLM's CPU runner calls in `torch.ops._C`. vLLM's own CPU build compiles them; these are Python.

register.py     defines each function of the other modules as an operation of the same name
batch.py        the runner's bookkeeping for a step
sampling.py     the sampler
activations.py  the variants of GELU
memory.py       the binding of memory to a NUMA node, which snug leaves to Linux

A function takes the arguments of its namesake in `vllm._cpu_ops`, in order, even those that it does not use.
"""
