"""The work of scripts/gpu_check.py. Start reading at run.py, which gives its order."""
