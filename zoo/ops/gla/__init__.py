"""The scan of gated linear attention."""
