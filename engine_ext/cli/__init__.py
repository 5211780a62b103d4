"""The `snug` command. Start at main.py.

A subcommand is a file, or a folder with a command.py. configs.py, engines.py, flags.py, sampling.py and traffic.py
are shared.
"""
