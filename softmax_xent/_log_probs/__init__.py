"""Log-probabilities of given ids, from logits and from hidden states."""
