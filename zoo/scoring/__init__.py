"""Score a model's outputs with losses and metrics."""
