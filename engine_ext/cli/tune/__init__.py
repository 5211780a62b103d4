"""`snug tune`. Each stage has a process of its own, so that it has the whole GPU.

command.py    the arguments, and the result as text
session.py    the order of the stages, and what is stored
engines.py    an engine with the user's settings, a few layers and random weights
subjects.py   finds the shapes in that engine at which snug has a kernel
steps.py      times its steps
kernels.py    checks and tunes those kernels, with no engine
"""
