"""The one splitter, and the history by which a run knows what it was trained on."""
