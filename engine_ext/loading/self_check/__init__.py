"""At every start, each rank compares the kernels that it is about to serve with against plain torch.

outcomes.py   what a check reports
experts.py    the INT4 experts' kernel, on a loaded layer and with that layer's router
attention.py  each kind of attention layer, through its backend and its own cache
inputs.py     seeded inputs for such a layer, and what plain attention makes of them
pages.py      the blocks and the metadata with which it runs
worker.py     `CheckingWorker`, which runs the checks before the warm-up
restart.py    in the engine's core: stops the start on a mismatch, or starts again on the next kernel
"""
