"""The means of extending vLLM, which the other folders share.

requested.py    whether a configuration has asked for snug
subclasses.py   finds the subclass of a mixin and one of vLLM's classes
replacing.py    wraps or replaces a function that has no hook
outputs.py      wraps a step's output
internals.py    all that snug relies on, for the contract tests
releases.py     all that differs between the supported releases
"""
