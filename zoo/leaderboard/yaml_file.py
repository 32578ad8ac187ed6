"""Read YAML as its writer means it: keys are text and unique, `[yes, no]` are words, and `1e3` is a number."""

import re
from pathlib import Path
from typing import Any

import yaml

from zoo.utils.errors import InputError
from zoo.utils.io import read_text

TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{TAG}merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} stands twice", problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = f"{TAG}str"  # or the label `off` would be False
        return node

    def compose_sequence_node(self, anchor: Any) -> yaml.SequenceNode:
        node = super().compose_sequence_node(anchor)
        for item in node.value:
            if item.tag == f"{TAG}bool" and item.value.lower() not in ("true", "false"):
                item.tag = f"{TAG}str"
        return node


_Loader.add_implicit_resolver(f"{TAG}float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789"))


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(read_text(path), _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
