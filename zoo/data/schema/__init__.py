"""What the columns mean: decided once from the training data, stored in the run, and checked on new files."""
