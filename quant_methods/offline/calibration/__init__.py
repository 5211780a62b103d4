"""Fits a calibration. Start at job.py; file.py has the format that users store."""
