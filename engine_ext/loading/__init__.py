"""What a worker does as it loads a model and starts up.

worker.py        `LoadingWorker`, which runs the steps of a load in order
report.py        `ReportingWorker`, the base of every snug worker, which adds the start-up message
calibration.py   finds the calibration file, and checks that it is this model's
fit/             fits the cache to the model, where no file does
self_check/      compares the kernels with plain torch
tuned.py         stores what `snug tune` has found, and gives it to every rank
kernels_in_use.py  names the kernels of a loaded model
identity.py      which weights and settings an engine serves; the calibration, KV stores and pools compare these
latents.py       folds the scales of an MLA cache into the weights
completeness.py  refuses a checkpoint that leaves a weight unfilled
receipts.py      records which weights a load has filled, for that check
"""
