"""Scan a recurrence that has one number of state for each channel."""
