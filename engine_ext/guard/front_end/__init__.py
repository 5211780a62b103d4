"""Makes sure that the caller of a stopped request is told, wherever one of vLLM's front ends would lose the stop.

install.py    wraps the front ends, and refuses the one that cannot export the guard's metrics
offline.py    `LLM` and `LLMEngine`: pooling, scoring and beam search
responses.py  the server's Responses API
"""
