"""Decide from the training data what the columns mean, store that in the run, and check new files against it."""
