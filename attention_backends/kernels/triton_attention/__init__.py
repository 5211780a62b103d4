"""The Triton kernels behind GQA and MLA: attention over FP8 blocks with a 16-bit query, and the cache write.

These words have one meaning in this folder:

- A *row* is one query head of one new token. A request's rows under a key head are numbered token by token.
- A *tile* is a run of one request's rows, which share one read of the cache.
- A *split* is a part of a tile's context. One program attends one split under one key head.
- A *partial* is the result of a split, where its tile has several. A second kernel merges them.

Start at launch.py, which runs attend.py and then merge.py.
"""
