"""`snug plan`. command.py goes from a configuration through architectures.py and sizes.py to capacity.py."""
