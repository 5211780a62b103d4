"""The fit: the calibration that an engine makes for itself at start-up, when it is given no file.

choice.py    in the front end, decides whether the engine fits its cache
start_up.py  on every rank, finds the fit or makes it, and applies it
seeded.py    makes it, by passing seeded tokens through the loaded model
kept.py      keeps it on disk for the next start

MLA needs none of the last two: ../latents.py fits its range to the weights as they load.
"""
