"""Deferred logits: a head's output, computed only if something other than the loss needs it."""
