"""The kernel that seals and verifies the bytes of full blocks. Start at layout.py."""
