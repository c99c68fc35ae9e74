"""A linear layer fused with the loss. Its logits exist one tile at a time."""
