"""Apply rotary position embeddings (RoPE)."""
