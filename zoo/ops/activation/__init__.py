"""Activations whose passes torch runs slowly, or in many launches."""
