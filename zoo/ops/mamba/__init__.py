"""Compute Mamba's selective scan."""
