"""Compute depthwise convolutions of a few taps on (B, L, C), each fused with what follows it."""
