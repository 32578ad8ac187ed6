"""Audit runs and pretrained models, for the command line."""
