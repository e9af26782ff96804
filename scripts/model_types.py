"""Print `trainer/models/model_types.json`: which of the installed transformers' model types FSDP2 can load."""

import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trainer.core.errors import UserError
from trainer.weights import skeleton


def is_rearranged(model_type: str) -> bool:
    """Return whether the back end refuses the type's default model for the way in which transformers loads it."""
    conversions = get_checkpoint_conversion_mapping(model_type) or []
    operations = [operation for each in conversions for operation in getattr(each, "operations", [])]
    if all(isinstance(operation, Concatenate | MergeModulelist) for operation in operations):
        return False  # stacked tensors load in shards, and building every model would take minutes
    with tempfile.TemporaryDirectory() as folder, torch.device("meta"):
        AutoConfig.for_model(model_type).save_pretrained(folder)
        model = skeleton.build(Path(folder), model_type, torch.bfloat16)
    try:
        skeleton.parts(model, model_type)
    except UserError:
        return True
    return False


def model_types() -> dict[str, list[str]]:
    classes = {CONFIG_MAPPING_NAMES[name] for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    causal = {name for name, config in CONFIG_MAPPING_NAMES.items() if config in classes}
    rearranged = set(filter(is_rearranged, causal))
    return {
        "loadable": sorted(causal - rearranged),
        "rearranged": sorted(rearranged),
        "not_causal": sorted(CONFIG_MAPPING_NAMES.keys() - causal),
    }


if __name__ == "__main__":
    print(json.dumps(model_types(), indent=0))
