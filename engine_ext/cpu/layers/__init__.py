"""vLLM's layers and attention backends, on snug's CPU kernels. There is a file for each kind of layer."""
