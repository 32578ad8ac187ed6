"""LayerNorm and RMSNorm, with a gate."""
