"""Presets, which Hydra finds as `pkg://zoo.configs`."""
