"""The indexer of sparse MLA. A GPU runs vLLM's own."""
