"""Compute softmax attention with padding and a window, without building an L × L matrix."""
