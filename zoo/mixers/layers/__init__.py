"""Provide the parts that several mixers share."""
