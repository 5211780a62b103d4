"""The kernels that sum the bytes of each slot as it is written, and later compare them. Start at layout.py."""
