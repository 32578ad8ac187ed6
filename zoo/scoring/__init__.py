"""Losses and metrics: how a model's outputs are scored."""
