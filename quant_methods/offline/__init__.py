"""Works on checkpoints without an engine.

checkpoint/     reads one, checks that it is whole, and tells it from others
calibration/    fits the cache's scales and the key transform to samples of text
compression/    rounds the experts, and writes the result
"""
