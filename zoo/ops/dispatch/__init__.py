"""Decide which backend of an op runs.

Every op has a plain `reference` and an ordered list of backends. `choice.run` picks one. A *form* is the code that
a backend runs. A *trial* checks a GPU kernel against torch, and times both.

    op         what an op and a backend declare
    backends   the kinds of backend that ops share: torch, CPU kernels and GPU kernels
    choice     from a backend's name to a form, in eager mode and under `torch.compile`
    passes     autograd for the forms that bring their own backward pass
    auto       whether a GPU kernel's trial found it right and faster
    trial      that check and that timing
    slices     the part of a large call that is checked
    watch      a running trial's progress, and how it is stopped
    table      the trials' results on disk
    hardware   whether GPU kernels can run here
"""
