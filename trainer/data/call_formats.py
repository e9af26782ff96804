"""The formats in which chat templates write tool calls, and vLLM's parser for each."""

import re
from typing import NamedTuple

from trainer.core.errors import UserError
from trainer.core.schema import suggest
from trainer.data.rendering import Renderer

# The call that a template is asked to write, to find its format and to test the parser.
PROBE_NAME, PROBE_ARGUMENTS = "probe", {"text": "a b", "count": 2}
PROBE_PROPERTIES = {
    "text": {"type": "string", "description": "A text."},
    "count": {"type": "integer", "description": "A number."},
}
PROBE_SCHEMA = {"type": "object", "properties": PROBE_PROPERTIES, "required": ["text"]}
PROBE_TOOLS = [
    {"type": "function", "function": {"name": PROBE_NAME, "description": "A tool.", "parameters": PROBE_SCHEMA}}
]

# The names that vLLM knows. A test compares them with its registry, which submission cannot import.
PARSERS = """
apertus beam cohere_command3 cohere_command4 deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4 deepseek_v41 dots
ernie45 functiongemma gemma4 gigachat3 glm45 glm47 granite granite-20b-fc granite4 granite_toolcall_parser hermes hf
hunyuan_a13b hy_v3 hy_v4 inkling internlm k2_horizon kimi_k2 kimi_k3 lfm2 ling3 llama3_json llama4_json
llama4_pythonic longcat mimo minicpm5 minimax_m2 minimax_m3 mistral muse muse_glimmer musespark olmo3 openai
phi4_mini_json plamo3 poolside_v1 pythonic qwen3_coder qwen3_json qwen3_xml ripple seed_oss step3 step3p5 step5 xlam
zaya zaya_xml
"""
NOTHING = "(?!)"  # a regular expression that never matches


class CallFormat(NamedTuple):
    """How a family of models writes a call. `signature`, `start` and `end` are regular expressions."""

    parser: str
    signature: str = NOTHING  # matches what a template of this format writes for the probe call
    start: str = NOTHING  # where a call begins, even a malformed one
    end: str = r"\Z"
    advice: str = "Give the tool's name and its arguments in the required format."  # for the model, after a bad call
    has_ids: bool = False  # the model gives each call an id


def _deepseek(name: str) -> str:
    return f"<\uff5ctool\u2581{name.replace(' ', '\u2581')}\uff5c>"


JSON_ARGUMENTS = "Write the arguments as one valid JSON object."
KEYS_AND_VALUES = "Write the tool's name, then a key and a value for each argument, and close every tag."
TAGS, DEEPSEEK = ("<tool_call>", "</tool_call>"), (_deepseek("calls begin"), _deepseek("calls end"))
HARMONY = "openai"
FORMATS = (
    CallFormat(
        "hermes", r"<tool_call>\s*\{", *TAGS, 'Between the tags, write valid JSON: {"name": "...", "arguments": {...}}'
    ),
    CallFormat(
        "qwen3_coder",
        r"<tool_call>\s*<function=",
        *TAGS,
        "Write <function=NAME>, then <parameter=KEY>VALUE</parameter> for each argument, and close every tag.",
    ),
    CallFormat("glm45", r"<tool_call>probe\s+<arg_key>", *TAGS, KEYS_AND_VALUES),
    CallFormat("glm47", r"<tool_call>probe<arg_key>", *TAGS, KEYS_AND_VALUES),
    CallFormat(
        "kimi_k2",
        r"<\|tool_call_begin\|>\s*functions\.probe:\d",
        r"<\|tool_call_begin\|>|<\|tool_calls_section_begin\|>(?!\s*<\|tool_call_begin\|>)",
        r"<\|tool_call_end\|>",
        f"Begin it with functions.NAME:NUMBER. {JSON_ARGUMENTS}",
        has_ids=True,
    ),
    CallFormat(
        "llama3_json",
        r'\A\s*(<\|python_tag\|>)?\{"name": "probe", "parameters"',
        r'<\|python_tag\|>|\A\s*\{(?=.*"name")(?=.*"(?:parameters|arguments)")',
        advice='Write only valid JSON: {"name": "...", "parameters": {...}}',
    ),
    CallFormat(HARMONY, r"to=functions\.probe", advice=f"Address it to functions.NAME. {JSON_ARGUMENTS}"),
    CallFormat("deepseek_v3", f"function{_deepseek('sep')}probe", *DEEPSEEK, JSON_ARGUMENTS),
    CallFormat("deepseek_v31", f"probe{_deepseek('sep')}", *DEEPSEEK, JSON_ARGUMENTS),
)


def probe(renderer: Renderer) -> str | None:
    """Return what the model writes for the probe call according to the template, or None if that writes no calls."""
    return renderer.written_call(PROBE_NAME, PROBE_ARGUMENTS, PROBE_TOOLS)


def choose(renderer: Renderer, parser: str | None) -> CallFormat:
    """Return the format of the template's calls, or that of `parser`, which is the value of `rollout.tool_parser`."""
    if parser and parser not in PARSERS.split():
        remedy = suggest(parser, PARSERS.split()) or f"use one of {', '.join(PARSERS.split())}"
        raise UserError(f"rollout.tool_parser={parser}: vLLM has no such parser; {remedy}")
    text = probe(renderer)
    written = next((each for each in FORMATS if re.search(each.signature, text or "")), None)
    if parser:
        named = next((each for each in FORMATS if each.parser == parser), None)
        return named or (written or CallFormat(parser))._replace(parser=parser)
    if text is None:
        raise UserError(
            "rollout.tool_parser: the chat template writes no tool calls, so their format is unknown; name one of "
            "vLLM's parsers, or set data.tools_in_prompt=true"
        )
    if not written:
        raise UserError(
            f"rollout.tool_parser: the chat template writes tool calls in an unknown format ({text!r:.200}); name "
            "vLLM's parser for it"
        )
    return written
