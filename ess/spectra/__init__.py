"""The singular values of the blocks that cross cuts: exact, by QR factors, or by Lanczos."""
