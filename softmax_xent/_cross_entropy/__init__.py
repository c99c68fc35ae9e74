"""Softmax cross-entropy on logits."""
