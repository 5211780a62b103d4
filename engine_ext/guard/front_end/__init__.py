"""Makes sure that the caller of a stopped request is told, wherever one of vLLM's front ends would lose the stop.

install.py    wraps the front ends, and refuses the one that cannot export the guard's metrics
endings.py    holds each request's last output until the scheduler clears it
offline.py    `LLM` and `LLMEngine`: pooling, scoring and beam search
responses.py  the server's Responses API
"""
