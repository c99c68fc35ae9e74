"""The engine of the linear forms, which makes a layer's logits a tile at a time for any loss."""
