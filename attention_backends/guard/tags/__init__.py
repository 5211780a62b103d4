"""The kernels that stamp what a step wrote, and check what it read. Start at reference.py."""
