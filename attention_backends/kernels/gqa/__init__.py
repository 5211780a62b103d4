"""Grouped-query attention. Start at reference.py."""
