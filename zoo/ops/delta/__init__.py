"""Compute the gated delta rule."""
