"""Make batches of several sizes and lengths, on which an export is traced and checked."""

import torch
from torch import Tensor

from zoo.mixers.base import Mixer, takes_mask
from zoo.runs.run import Run
from zoo.utils.seeding import generator_for

Probe = dict[str, Tensor]  # the model's arguments: "inputs", and "mask" where the task pads

# (batch, length). The first is traced, where a size of 1, or two equal sizes, would be taken for a rule.
SHAPES = ((3, 37), (1, 1), (2, 6), (5, 128), (2, 301))
MAX_USUAL_LENGTH = 2048  # a run's own length is checked too, up to this


def probes_for(run: Run) -> list[Probe]:
    """Return the batch to trace, and then others. The built-in tasks on files need none of their data for it."""
    if (schema := run.task.data_schema()) is None:
        return _from_examples(run)
    generator, probes = generator_for(0, "probe"), []
    mixers = [module for module in run.model.modules() if isinstance(module, Mixer)]
    pads = schema.inputs.media != "image" and all(map(takes_mask, mixers))
    for batch, length in (*SHAPES, (1, min(run.task.seq_len, MAX_USUAL_LENGTH))):
        length = min(length, getattr(run.model.backbone, "limit", None) or length)
        probe = {"inputs": schema.inputs.draw(batch, length, generator)}
        if pads:
            probe["mask"] = torch.arange(length) < torch.linspace(length, length // 2 + 1, batch).long()[:, None]
        probes.append(probe)
    return probes


def _from_examples(run: Run) -> list[Probe]:
    """Make probes of the task's own examples, and of their first halves too if the model takes that length."""
    examples = run.examples(5)
    whole = {"inputs": examples.inputs} | ({} if examples.mask is None else {"mask": examples.mask})
    probes = [
        {name: tensor[torch.arange(batch) % examples.size] for name, tensor in whole.items()} for batch in (3, 1, 5)
    ]
    if examples.inputs.ndim > 1 and (length := examples.inputs.shape[1]) > 1:
        shorter = {name: tensor[:, : length // 2].contiguous() for name, tensor in whole.items()}
        try:
            with torch.no_grad():
                run.model(*shorter.values())
        except Exception:  # a user's encoder or head may take one length only, and say so in any way
            return probes
        probes.append(shorter)
    return probes
