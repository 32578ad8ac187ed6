"""From settings to a trained run folder, and back to a model."""
