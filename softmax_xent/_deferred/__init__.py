"""Logits that a head has not made, and that a loss can take as its linear form."""
