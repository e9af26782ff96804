"""Provides the few names that a verl tool's file imports from verl, so that it runs without verl and Ray."""

import importlib.machinery
import importlib.util
import sys
import uuid
from typing import Any

from pydantic import BaseModel, ConfigDict


class _Schema(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class OpenAIFunctionPropertySchema(_Schema):
    type: str | list[str] | None = None
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(_Schema):
    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = {}
    required: list[str] = []


class OpenAIFunctionSchema(_Schema):
    name: str
    description: str = ""
    parameters: OpenAIFunctionParametersSchema | None = None
    strict: bool = False


class OpenAIFunctionToolSchema(_Schema):
    type: str = "function"
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None

    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.image or self.video)

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)


class BaseTool:
    """A tool that needs only `execute`. Its schema is given to it, or comes from `get_openai_tool_schema`."""

    tool_schema: Any = None

    def __init__(self, config: dict[str, Any], tool_schema: Any = None) -> None:
        self.config = config
        if not (schema := tool_schema or self.get_openai_tool_schema()):
            raise ValueError("it has no schema: define get_openai_tool_schema, or give tool_schema in a YAML file")
        self.tool_schema, self.name = schema, schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def calc_reward(self, instance_id: str, **kwargs: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        """Free what `create` has made."""


def rollout_trace_op[Function](function: Function) -> Function:
    """Return the function as it is, since there is no tracing."""
    return function


def install() -> None:
    """Make verl's modules importable in this process, unless verl is installed."""
    if importlib.util.find_spec("verl"):
        return
    schemas = [*_Schema.__subclasses__(), ToolResponse]
    contents: dict[str, list[Any]] = {
        "verl": [],
        "verl.tools": [],
        "verl.tools.schemas": schemas,
        "verl.tools.base_tool": [BaseTool, OpenAIFunctionToolSchema, ToolResponse],
        "verl.utils": [],
        "verl.utils.rollout_trace": [rollout_trace_op],
    }
    for name, members in contents.items():
        spec = importlib.machinery.ModuleSpec(name, None, is_package=not members)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        vars(module).update({member.__name__: member for member in members})
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
