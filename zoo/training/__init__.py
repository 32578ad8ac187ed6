"""Train and score models."""
