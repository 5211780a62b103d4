"""Fault injection, for `snug drill` alone. No engine imports it, so no request or server option can reach it."""
