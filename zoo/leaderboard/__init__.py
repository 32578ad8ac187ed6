"""Run suites of mixers and tasks, and rank the results in tables and on a page."""
