"""A router's choice of experts, by a softmax."""
