"""Measure the time and the memory of mixers by length, for `zoo bench`."""
