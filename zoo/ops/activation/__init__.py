"""Speed up the activations that torch runs slowly, or in many kernel launches."""
