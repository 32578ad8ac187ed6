"""From finished runs to a table and a figure."""
