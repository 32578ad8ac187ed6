"""Provide what every other package needs: errors, files, seeds, memory, timing and formatting."""
