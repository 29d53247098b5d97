"""Saved classifiers in format 1, which earlier releases wrote and this one only reads."""

import json

import safetensors.torch

from commem.format_1 import PLUS_SETTINGS


def convert_to_format_1(content, plus_settings=None):
    """Returns the format 2 ComMem classifier `content` in format 1. `plus_settings` default to 0, as in 08e920d."""
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    metadata = json.loads(header["__metadata__"]["commem"]) | {"format_version": 1}
    assert metadata.pop("method") == "commem"
    metadata["config"] |= dict.fromkeys(PLUS_SETTINGS, 0.0) if plus_settings is None else plus_settings
    tensors = {name.removeprefix("state."): value for name, value in safetensors.torch.load(content).items()}
    return safetensors.torch.save(tensors, {"commem": json.dumps(metadata)})
