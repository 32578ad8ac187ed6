"""Turn finished runs into a table and a figure."""
