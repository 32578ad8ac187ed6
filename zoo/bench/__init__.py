"""`zoo bench`: the time and the memory of mixers, by length."""
