"""The scheduler's half of the guard. Start at scheduler.py.

allocation.py   hears of each grant, prefix hit and release from vLLM's cache managers
ledger.py       the account of them, and the `Update` for the next step
holding.py      its account of one request's blocks
audits.py       when a request's blocks are compared with their checksums
endings.py      clears a request's ending once its last audit has passed
loads.py        has the workers take in what a KV connector has loaded
store.py        follows blocks into an offloading connector's store and back
races.py        the rule `race`, which needs no kernel
taint.py        who else is affected when a request has read a wrong block
recovery.py     evicts those blocks, and aborts or recomputes those requests
stops.py        sends an aborted request's error, and the counts, to the front end
peers.py        verdicts among the schedulers of an external launcher
"""
