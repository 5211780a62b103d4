"""Writes a checkpoint with INT4 experts. Start at job.py."""
