"""The decode pool's part of a handoff. It reads a prompt's blocks, and verifies them before any request uses them.

- scheduler.py validates `kv_transfer_params`, and keeps an `Arrival` for each handoff that it awaits.
- receiver.py sums the blocks on each rank when NIXL's read has ended.
- arrival.py compares the ranks' checksums with the prefill pool's.
"""
