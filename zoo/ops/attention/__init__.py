"""Softmax attention with padding and a window, which never builds L × L."""
