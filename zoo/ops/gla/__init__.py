"""Compute the scan of gated linear attention."""
