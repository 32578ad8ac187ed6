"""Labelled files: finding them, decoding them and splitting them."""
