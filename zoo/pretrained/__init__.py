"""Load pretrained models as the start of a run. Only importing `backbone` or `transformer` needs transformers."""
