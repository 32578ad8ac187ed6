"""Present what an audit found as data, tables, plots and a page."""
