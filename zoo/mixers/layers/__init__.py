"""The parts that several mixers share."""
