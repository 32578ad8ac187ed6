"""Long convolutions."""
