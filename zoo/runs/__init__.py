"""A run: its folder, its model, its data and its device."""
