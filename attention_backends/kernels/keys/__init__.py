"""A calibration's transform of queries and keys. Start at reference.py."""
