"""The scheduler's half of the guard. Start at scheduler.py.

allocation.py   hears of each grant, prefix hit and release from vLLM's cache managers
ledger.py       the account of them, and the `Update` for the next step
holding.py      its account of one request's blocks
seals.py        which full blocks that step seals or verifies
races.py        the rule `race`, which needs no kernel
taint.py        who else is affected when a request has read a wrong block
recovery.py     evicts those blocks, and aborts or recomputes those requests
stops.py        sends an aborted request's error to the front end
peers.py        verdicts among the schedulers of an external launcher
"""
