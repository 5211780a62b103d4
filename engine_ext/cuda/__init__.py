"""On CUDA the platform is vLLM's own. These are only snug's mixins over its worker and its runner."""
