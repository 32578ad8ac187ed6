"""Compute the singular values of the blocks that cross cuts: exactly, by QR factors, or by Lanczos."""
