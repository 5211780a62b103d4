"""The measurements of scripts/guard_cost.py."""
