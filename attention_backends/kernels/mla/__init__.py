"""Multi-head latent attention. Start at reference.py."""
