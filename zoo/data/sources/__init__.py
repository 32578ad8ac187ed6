"""From files to rows. A source knows formats, and nothing of what a column means."""
