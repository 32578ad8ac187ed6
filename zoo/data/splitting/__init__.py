"""Assign records to splits, and keep the history by which a run knows what it was trained on."""
