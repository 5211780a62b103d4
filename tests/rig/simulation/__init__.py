"""vLLM's real engine core, schedulers and GPU block tables, with the guard, around a model that is only a hash."""
