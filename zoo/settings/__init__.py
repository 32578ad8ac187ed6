"""Resolve a user's settings and the presets into a run's config."""
