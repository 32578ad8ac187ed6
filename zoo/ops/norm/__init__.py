"""Compute LayerNorm and RMSNorm, with an optional gate."""
