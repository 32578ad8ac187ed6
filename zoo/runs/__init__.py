"""Create and open runs, each with its folder, its model, its data and its device."""
