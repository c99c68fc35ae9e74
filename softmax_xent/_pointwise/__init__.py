"""Losses that take each element by itself."""
