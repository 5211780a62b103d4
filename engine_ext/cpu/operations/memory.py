"""The one operation that vLLM's CPU worker calls as it starts."""


def init_cpu_memory_env(numa_nodes: list[int]) -> None:
    """Does nothing. vLLM's build binds memory here, but Linux puts it near the core that first writes it anyway."""


OPERATIONS = (init_cpu_memory_env,)
