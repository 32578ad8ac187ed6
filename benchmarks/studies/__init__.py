"""Studies of effective state-size. Each module is one command, and `--scale paper` sizes it for GPUs."""
