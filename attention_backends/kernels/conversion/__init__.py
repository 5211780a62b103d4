"""Copies blocks of one layer from one cache format to another, for a handoff. `rows.py` describes the formats."""
