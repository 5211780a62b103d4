"""The state of a Mamba 2, gated delta or KDA layer, and the short convolution before it.

A head's state S is [value size, key size]. For each token in turn:

    S = S * decay                          by key channel
    S = S + outer(update, key)             update = strength * value, less strength * (S @ key) under the delta rule
    out = S @ query
"""
