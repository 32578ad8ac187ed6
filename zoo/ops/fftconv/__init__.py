"""Compute long convolutions by FFT."""
