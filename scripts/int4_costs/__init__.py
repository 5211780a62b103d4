"""The measures of int4_cache.py."""
