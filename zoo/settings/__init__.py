"""From a user's settings and the presets to a run's resolved config."""
