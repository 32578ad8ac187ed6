"""Suites of runs, and the tables and the page that rank them."""
