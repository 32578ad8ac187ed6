"""Turn users' files into batches, in four parts.

`sources` reads files as rows, `schema` gives each column its role, `codecs` turn inputs and targets into tensors and
back, and `splitting` assigns records to splits. `records.py` joins them.
"""
