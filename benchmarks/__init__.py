"""Times softmax_xent beside a copy of the logits and beside its peers."""
