"""The matrix products of a linear layer."""
