"""Rotary position embedding, in the style of GPT-NeoX."""
