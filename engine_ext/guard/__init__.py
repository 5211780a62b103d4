"""The cache guard in the engine. docs/architecture.md follows one step through it.

scheduler/    keeps the ledger, sends each step's `Update`, and acts on the `Verdict`s
worker/       keeps the records on its device, and launches the kernels of attention_backends/guard
front_end/    holds an ending until it is cleared, and tells the caller of a stopped request
messages.py   `Update` and `Verdict`
executor.py   carries every rank's verdict back; ray_executor.py does so under Ray
connectors.py which KV connectors' loads are verified
groups.py     which cache groups are covered
metrics.py    the counts, on their way to Prometheus
"""
