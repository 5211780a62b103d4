"""The handoff of a prompt's blocks from a prefill pool to a decode pool, over vLLM's NIXL connector.

One handoff passes through these files, in this order:

1. prefill/scheduler.py reserves staging blocks for the prompt, and orders them filled in the step that ends it.
2. prefill/worker.py takes the order. prefill/sender.py converts the blocks into the staging buffer, and sums them.
3. prefill/scheduler.py returns the checksums in `kv_transfer_params`, which the router passes to a decode pool.
4. decode/scheduler.py checks their signature and their contents. Then vLLM's connector reads the staged blocks.
5. decode/receiver.py sums the blocks that have arrived, and decode/arrival.py compares the two pools' checksums.
   If the pools' fits differ, decode/rebasing.py moves the blocks into the decode pool's.
6. scheduler.py lets the request run, or else stops or recomputes it as the `guard` option says.

Both pools share the rest:

- configure.py and connector.py put snug's classes in place of vLLM's, and peer.py has the bases of those classes.
- side_channel.py carries the prefill pool's fit, once for each pair of engines.
- layers.py describes each layer's blocks as they travel, and checksums.py sums them.
- parameters.py defines `kv_transfer_params`, with the hashes of prompts.py and the terms of terms.py.
- secret.py has the secret with which they are signed.
"""
