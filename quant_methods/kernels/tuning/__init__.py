"""The tile sizes of snug's Triton kernels: tables/ holds them, and `tiles` reads them."""
