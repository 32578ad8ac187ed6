"""From a trained run to a model and a tokenizer of transformers."""

from typing import Any

import torch.nn.functional as F
from transformers import PreTrainedTokenizerFast

from zoo.data.codecs.text import Text
from zoo.hf.config import ZooConfig
from zoo.hf.models import ZooForCausalLM, ZooForMaskedLM, ZooForSequenceClassification, ZooPreTrainedModel
from zoo.hf.tokenizer import Kind, build_tokenizer
from zoo.models.backbone import as_specs
from zoo.runs.run import Run
from zoo.runs.transfer import token_embeddings

PROBLEM_TYPES: dict[str, Any] = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
NEVER = -30.0  # the logit of a special token. No lower: a token that is added later starts from the mean of all


def convert(run: Run, inputs: Text) -> tuple[ZooPreTrainedModel, PreTrainedTokenizerFast]:
    task, head = run.task, run.model.head.state_dict()
    schema, is_lm = task.data_schema(), bool(task.causal)
    assert schema is not None
    kind: Kind = "classifier" if schema.targets else "lm" if is_lm else "mlm"
    tokenizer = build_tokenizer(inputs, kind, has_lines=is_lm or (kind == "classifier" and len(schema.roles.input) > 1))
    tokens = F.pad(token_embeddings(run.model.encoder).detach(), (0, 0, 0, 1))  # a row for padding
    weights = {f"model.backbone.{name}": tensor for name, tensor in run.model.backbone.state_dict().items()}
    weights["model.embeddings.tokens.weight"] = tokens
    if ngrams := list(getattr(run.model.encoder, "ngrams", ())):
        weights["model.embeddings.hashed.weight"] = run.model.encoder.get_parameter("hashed.weight")

    block = run.config.model.for_backbone()
    options: dict[str, Any] = {
        "mixer": [
            spec | {"backend": "auto"} if "backend" in spec else spec
            for spec in as_specs(run.config.to_dict()["mixer"])
        ],
        "vocab_size": len(tokens),
        "hidden_size": block.pop("dim"),
        "num_hidden_layers": block.pop("depth") or len(run.model.backbone.blocks),
        "seq_len": run.config.mixers[0]["seq_len"],
        "causal": all(spec.get("causal") for spec in run.config.mixers),
        "context_length": task.seq_len,
        "ngrams": ngrams,
        "block": block,
        "pad_token_id": tokenizer.pad_token_id,
    }
    model: ZooPreTrainedModel
    if targets := schema.targets:
        labels = dict(enumerate(targets.names))
        options |= {"id2label": labels, "label2id": {label: number for number, label in labels.items()}}
        options |= {f"target_{name}": list(getattr(targets, name, ())) for name in ("mean", "std")}
        model = ZooForSequenceClassification(ZooConfig(**options, problem_type=PROBLEM_TYPES[targets.name]))
        weights["classifier.weight"], weights["classifier.bias"] = head["weight"], head["bias"]
    else:
        model = (ZooForCausalLM if is_lm else ZooForMaskedLM)(ZooConfig(**options))
        special = len(tokens) - len(head["bias"])
        weights["lm_head.weight"] = F.pad(head["weight"], (0, 0, 0, special))
        weights["lm_head.bias"] = F.pad(head["bias"], (0, special), value=NEVER)
    model.load_state_dict(weights)
    return model.eval(), tokenizer
