"""The prefill pool's part of a handoff. It stages a prompt's blocks, and holds them until a decode pool has read them.

- scheduler.py deals out the staging blocks, and writes `kv_transfer_params`.
- staging.py has the staging buffer, and the orders by which the scheduler has it filled.
- worker.py sets the buffer's memory aside at start-up, and carries out a step's orders after sampling.
- sender.py converts the blocks, sums them, and lets NIXL serve the buffer.
"""
