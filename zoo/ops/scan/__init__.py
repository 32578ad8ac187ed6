"""The scan of a recurrence with one number of state for each channel."""
