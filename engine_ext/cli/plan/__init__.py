"""`snug plan`. It has no table of models: vLLM builds its own layers on the meta device, and plans its own cache.

command.py    the arguments, and the process that everything below runs in
gpus.py       the GPUs that it knows by name
report.py     the plan that `--json` prints
planner.py    the columns of the plan, and the search for a layout that fits
stand_in.py   makes a process pass for a worker on such a GPU
stages.py     builds the layers of each pipeline stage
weights.py    counts their bytes
cache.py      has vLLM lay out their cache
capacity.py   what fits, from those two
splits.py     the tensor parallel sizes that divide a model
text.py       the plan as text
"""
