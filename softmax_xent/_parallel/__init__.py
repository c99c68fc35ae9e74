"""Losses whose classes or rows are sharded over the ranks of a process group."""
