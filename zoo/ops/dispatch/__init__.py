"""Which form of an op runs.

Every op has a plain `reference` form, a `torch` form for any device, and a GPU kernel. `choice.run` picks one:

    op         what an op declares
    choice     from a backend's name to a form, in eager mode and under `torch.compile`
    passes     autograd for the forms that bring their own backward pass
    auto       the default: a kernel where its trial found it right and faster
    trial      that check and that timing
    table      the trials' results on disk
    hardware   whether kernels can run here
"""
