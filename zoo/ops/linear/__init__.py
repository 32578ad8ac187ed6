"""Compute the matrix products of a linear layer."""
