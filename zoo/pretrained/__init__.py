"""Pretrained models as the start of a run. Only `hub` and `record` can be imported without transformers."""
