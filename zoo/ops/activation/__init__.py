"""Activations that are slow in torch on a CPU."""
