"""Find a model's operators, plan how to measure each, and measure them."""
