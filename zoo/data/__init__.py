"""Users' files: finding, decoding and splitting them."""
