"""The formats that a `--data` file may have. Start at reader.py."""
