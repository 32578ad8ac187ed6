"""Launch many runs at once. Only this package knows Hydra's launchers."""
