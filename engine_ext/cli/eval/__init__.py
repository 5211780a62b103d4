"""`snug eval`. command.py runs a session.py for each of settings.py, and compares them by measures.py."""
