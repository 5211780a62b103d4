"""Checksums of the blocks in a handoff, one for each block and lane. A lane is one head, summed over several layers.

The sum is the guard's keyed sum. Here its keys depend on a layer's name alone, and each head is summed apart, so pools
of any tensor or pipeline parallel size get the same checksums from the same bytes.
"""
