"""The patch of a transformers model, and the logits that its head defers."""
