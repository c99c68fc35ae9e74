"""Divergences of a student from a teacher, from logits and from hidden states."""
