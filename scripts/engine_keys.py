"""Print `trainer/config/engine_keys.json` for the installed vLLM and Megatron-Core."""

import dataclasses
import json
import re
from typing import Any

from trainer import devices


def type_name(annotation: Any) -> str:
    text = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    bare = re.sub(r"(typing\.)?Optional\[(.*)\]", r"\2", text).removesuffix(" | None")
    return bare if bare in ("bool", "int", "float", "str") else "any"


def engine_keys() -> dict[str, dict[str, str]]:
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer import TransformerConfig
    from vllm import EngineArgs

    return {
        config.__name__: {
            field.name: type_name(field.type)
            for field in sorted(dataclasses.fields(config), key=lambda field: field.name)
            if field.init and not field.name.startswith("_")
        }
        for config in (EngineArgs, TransformerConfig, DistributedDataParallelConfig, OptimizerConfig)
    }


if __name__ == "__main__":
    devices.select("cpu")
    print(json.dumps(engine_keys(), indent=0))
