"""How far a model is from its source, and each layer's share of that."""
