"""Which form of an op runs."""
