"""Reads a checkpoint. Start at shards.py for its files, or at identity.py for what tells two models apart."""
