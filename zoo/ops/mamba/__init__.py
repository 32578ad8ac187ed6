"""Mamba's scan."""
