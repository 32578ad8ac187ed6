"""Read files as rows. A source knows file formats, and nothing of what a column means."""
