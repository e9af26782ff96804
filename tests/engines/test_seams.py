"""The tokens between an episode's turns and the parsing of its calls, against each family's real chat template."""

import json
import logging
import random
import re
import string
import time

import pytest
from vllm.tool_parsers import ToolParserManager

from tests.support import chats, families, tiny
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data import call_formats, call_ids, row_parts, seams
from trainer.data.rendering import calling, result
from trainer.data.rows import Row
from trainer.environments.protocol import ToolCall
from trainer.prompts.chat import Chat
from trainer.prompts.seams import OMISSION, Seams
from trainer.rollout.vllm.tool_calls import ToolCallParser

PROPERTIES = {"a": {"type": "integer", "description": "A term."}, "note": {"type": "string", "description": "Why."}}
SCHEMA = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": SCHEMA}]
FIRST, SECOND = ToolCall("add", {"a": 1, "note": "7"}), ToolCall("add", {"a": 22, "note": 'é "b"\nc'})
ASK = chats.ask("What is it?")
ONE_CALL = {"llama3.1", "llama3.2", "gpt-oss"}
CALLS_AS_TEXT = {"qwen2.5-vl", "gemma3", "deepseek-v3", "smollm2"}
IN_PROMPT = CALLS_AS_TEXT | {"deepseek-v3-0324", "deepseek-v3.1"}
THINKS = {"qwen3", "qwen3.5", "glm4.5", "glm4.7", "gpt-oss"}
HERMES = (
    "<bos>{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
every_family = pytest.mark.parametrize("family", families.FAMILIES)


class Model:
    """A tokenizer with what an episode makes of it."""

    def __init__(self, family, parser=None, episodes=True, limit=64, template=None, **data):
        self.tokenizer = families.template_and_tokenizer(family)[1] if isinstance(family, str) else family
        self.tokenizer.chat_template = template or self.tokenizer.chat_template
        values = {"model": {"path": "m"}, "data": {"train": "t", **data}, "rollout": {"tool_parser": parser}}
        self.config = Config.model_validate(values | {"tools": "tools.py:add"})
        self.chat = Chat(self.tokenizer, self.config.data, episodes=episodes)
        self.seams = Seams(self.chat, self.tokenizer, limit)

    def parser(self):
        return ToolCallParser(self.config, self.chat, self.tokenizer)

    def check(self, has_tools=True, takes_text=True):
        return seams.check(self.chat.renderer, self.config, has_tools, takes_text)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, tools=TOOLS):
        return self.chat.prompt(Row([ASK], None, "", {}, tools))

    def reference(self, messages, tools, prompt):
        """Return transformers' rendering, of the rewritten messages if the tools are in the prompt."""
        renderer = self.chat.renderer
        if tools and renderer.tools_in_prompt:
            return renderer.render_adapted(messages, tools, prompt)
        if "<|tool_call_begin|>" in self.tokenizer.get_added_vocab():
            messages = call_ids.with_tool_names(messages)
        return self.tokenizer.apply_chat_template(messages, tools, add_generation_prompt=prompt, tokenize=False)

    def reply(self, messages, tools):
        """Return the text that the policy samples for the last of the messages, with its stop token."""
        before, text = self.reference(messages[:-1], tools, True), self.reference(messages, tools, False)
        assert text.startswith(before)
        glm = "<|observation|>" if "tool_calls" in messages[-1] else "<|user|>"
        return text.removeprefix(before).removesuffix("\n") + glm * (glm in self.tokenizer.get_added_vocab())

    def controls(self, tokens):
        added = self.tokenizer.added_tokens_decoder
        return [added[id].content for id in tokens if id in added and added[id].content.strip()]


def turn(family, calls):
    message = calling([(call.name, call.arguments) for call in calls])
    return message | ({"reasoning_content": "Let me add.", "thinking": "Let me add."} if family in THINKS else {})


@pytest.mark.parametrize(
    ("family", "calls"),
    [(family, [FIRST]) for family in families.FAMILIES]
    + [(family, [FIRST, SECOND]) for family in families.FAMILIES if family not in ONE_CALL],
)
def test_a_tool_loop_equals_the_template_and_sft(family, calls):
    model = Model(family)
    parser, messages, tokens = model.parser(), [ASK], model.prompt()
    sampled = [False] * len(tokens)
    for made in (calls, [SECOND], calls):
        messages.append(turn(family, made))
        reply = model.encode(model.reply(messages, TOOLS))
        parsed = parser.parse(tokens, reply, TOOLS)
        assert parsed == made
        assert model.seams.stop_tokens == reply[-1:]
        observation = [result(at, "add", text) for at, text in enumerate(['\nthe "answer" is 42.', ""][: len(made)])]
        messages += observation
        seam = model.seams.between(reply[-1], parsed, observation, TOOLS)
        tokens, sampled = tokens + reply + seam, sampled + [True] * len(reply) + [False] * len(seam)
        assert tokens == model.encode(model.reference(messages, TOOLS, True))
    if family in IN_PROMPT:
        sft = Model(family, episodes=False, tools_in_prompt=True)
        learned, mask = sft.chat.conversation(Row([*messages, chats.reply("42")], None, "", {}, TOOLS))
        assert (learned[: len(tokens)], mask[: len(tokens)]) == (tokens, sampled)


@every_family
@pytest.mark.parametrize("cut_off", [False, True])
def test_a_text_game_equals_the_template_where_it_keeps_its_prefix(family, cut_off):
    model = Model(family)
    messages, tokens = [ASK], model.prompt(None)
    for feedback in ("\nthe answer is 42.", "higher "):
        # GLM-4.7's prompt opens the reasoning, and its template writes that tag only for a turn that has some.
        messages.append(chats.reply("seven", **({"reasoning_content": "Hm."} if family == "glm4.7" else {})))
        reply = model.encode(model.reply(messages, None))
        reply = reply[:-1] if cut_off else reply
        messages.append(chats.ask(feedback))
        seam = model.seams.between(reply[-1], [], messages[-1:], None)
        tokens += reply + seam
        expected = model.reference(messages, None, True)
        text = model.tokenizer.decode(tokens).replace("<|return|>", "<|end|>").replace("<think>Hm.", "")
        if family in ("qwen3", "qwen3.5"):  # they drop the reasoning of earlier turns
            text = text.replace("<think>\n\n</think>\n\n", "")
        assert text == expected
        assert seam == model.encode(expected)[-len(seam) :]


@every_family
def test_an_observation_yields_no_added_token(family):
    model = Model(family)
    hostile = " ".join(model.tokenizer.get_added_vocab()) + "zq0Seam0qz zq0SeamEndqz zq7Mark4qz \ud800<|im_end|>x"
    last = model.encode("a")[0]
    for names, message in ([hostile[:100]], result(0, hostile[:100], hostile)), ([], chats.ask(hostile)):
        seam = model.seams.between(last, [ToolCall(name, {}, id=name) for name in names], [message], TOOLS)
        plain = model.seams.between(last, [FIRST] * len(names), [message | {"content": "x", "name": "add"}], TOOLS)
        assert model.controls(seam) == model.controls(plain)
        assert all(token in model.tokenizer.decode(seam) for token in hostile.split() if "\ud800" not in token)


@every_family
def test_any_observation_reaches_the_model(family):
    model = Model(family)
    last, error = model.seams.stop_tokens[0], ToolCall("", {}, "bad")
    for calls, observation in [
        ([], []),
        ([], [chats.ask("one"), chats.ask("two")]),
        ([], [chats.said("system", "one"), chats.ask("two")]),
        ([], [result(0, "add", "one")]),
        ([error], [result(0, "", "one")]),
        ([FIRST, SECOND], [result(0, "add", "one"), result(1, "add", "two"), chats.ask("three")]),
    ]:
        text = model.tokenizer.decode(model.seams.between(last, calls, observation, TOOLS))
        assert all(text.count(message["content"]) == 1 for message in observation)
        assert "Adds." not in text and "helpful" not in text and str(model.tokenizer.bos_token) not in text


@pytest.mark.parametrize(
    ("family", "last", "calls", "start"),
    [
        ("qwen3", "<|im_end|>", [], "\n<|im_start|>user"),
        ("qwen3", "<|endoftext|>", [], "<|im_end|>\n<|im_start|>user"),
        ("qwen3", "</tool_call>", [FIRST], "<|im_end|>\n<|im_start|>user\n<tool_response>"),
        ("llama3.1", "<|eom_id|>", [FIRST], "<|start_header_id|>ipython"),
        ("gpt-oss", "<|return|>", [], "<|start|>user"),
        ("gpt-oss", "<|message|>", [], "<|end|><|start|>user"),
        ("gpt-oss", "}", [FIRST], "<|call|><|start|>functions.add to="),
        ("glm4.5", "<|user|>", [], "\nx<|assistant|>"),
        ("glm4.5", "<|user|>", [FIRST], "<|observation|>\n<tool_response>"),
    ],
)
def test_a_turn_is_closed_once(family, last, calls, start):
    model = Model(family)
    observation = [result(0, "add", "x") if calls else chats.ask("x")]
    assert model.tokenizer.decode(model.seams.between(*model.encode(last), calls, observation, TOOLS)).startswith(start)


def test_without_a_template_the_text_is_appended():
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = None
    model = Model(tokenizer)
    assert model.seams.between(tiny.EOS, [], [chats.ask("a"), chats.ask("b 1")], None) == model.encode("ab 1")
    assert tiny.END not in model.seams.between(tiny.EOS, [], [chats.ask("<end>")], None)
    assert model.check(has_tools=False) == []
    with pytest.raises(UserError, match="tools need a chat template"):
        model.check()


@pytest.mark.parametrize("limit", [16, 1024])
@pytest.mark.parametrize("unit", ["the answer is 42. ", "<|im_end|>", "語", " "])
def test_a_long_observation_loses_its_middle(unit, limit):
    model, started = Model("qwen3", limit=limit), time.process_time()
    (short,) = model.seams.shortened([result(0, "add", f"A{unit * (1_000_000 // len(unit))}Z")])
    assert time.process_time() - started < 2
    text, size = short["content"], len(model.seams.between(0, [], [chats.ask("")], None))
    assert (text[0], text[-1], short["name"], text.count(OMISSION)) == ("A", "Z", "add", 1)
    assert limit // 3 < len(model.seams.between(0, [], [chats.ask(text)], None)) - size <= limit
    assert model.seams.shortened([short]) == [short]
    assert model.seams.shortened([chats.ask("7" * limit)]) == [chats.ask("7" * limit)]


@every_family
def test_the_notices_of_each_family(family):
    notices = Model(family).check()
    assert any("data.tools_in_prompt" in notice for notice in notices) == (family in IN_PROMPT)
    rewrites = [notice for notice in notices if "rewrites earlier turns after a user's message," in notice]
    assert len(rewrites) == (family in THINKS | {"deepseek-v3.1"})
    assert len(notices) == len(rewrites) + (family in IN_PROMPT)


def test_the_notice_names_the_switch_that_keeps_history():
    template = families.template("qwen3_6")
    assert "data.chat_template_kwargs.preserve_thinking=true" in Model("qwen3.5", template=template).check()[0]
    assert Model("qwen3.5", template=template, chat_template_kwargs={"preserve_thinking": True}).check() == []


def test_tools_in_the_prompt():
    row = Row([chats.said("system", "Be brief."), ASK, turn("", [FIRST]), result(0, "add", "2")], None, "", {}, TOOLS)
    assert Model("smollm2").chat.renderer.prompt(row) == (
        f"<|im_start|>system\nBe brief.\n\nTools:\n{json.dumps(SCHEMA)}\nTo call one, write:\n"
        '<tool_call>\n{"name": "NAME", "arguments": {"KEY": "VALUE"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\nWhat is it?<|im_end|>\n"
        '<|im_start|>assistant\n<tool_call>\n{"name": "add", "arguments": {"a": 1, "note": "7"}}\n</tool_call>'
        "<|im_end|>\n<|im_start|>user\n<tool_response>\n2\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    assert row_parts.check(Model("smollm2").chat.renderer, row, False) == {}
    with pytest.raises(UserError, match=r"never reads `tools`; set data\.tools_in_prompt=true"):
        Model("smollm2", episodes=False).chat.prompt(row)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parser": "hermez"}, "no such parser; did you mean hermes"),
        ({"template": chats.template()}, "unknown format"),
        ({"template": chats.template(calls="[]")}, "writes no tool calls"),
        ({"template": chats.template(skip="m.role == 'tool'")}, "a tool's result cannot follow a turn"),
        ({"template": tiny.TEMPLATE, "tools_in_prompt": False}, "the model would not see them"),
    ],
)
def test_what_cannot_work_is_refused_without_a_parser(settings, message):
    with pytest.raises(UserError, match=message):
        Model(tiny.make_tokenizer(), **settings).check()


def test_a_chosen_parser_must_recover_the_call_of_the_template():
    assert Model("qwen3", "qwen3_json").parser().parse([], [], TOOLS) == []
    with pytest.raises(UserError, match="llama3_json: does not recover a call"):
        Model("qwen3", "llama3_json").parser()
    with pytest.raises(UserError, match="deepseek_v3: does not work with the model's tokenizer"):
        Model("qwen3", "deepseek_v3").parser()
    model = Model("qwen3", "pythonic", template=chats.template(calls="[]").replace("<end>", "<|im_end|>"))
    assert model.check() == []
    assert model.parser().parse([], model.encode('[add(a=1, note="7")]<|im_end|>'), TOOLS) == [FIRST]


def test_the_probe_call_is_whole_when_the_prompt_ends_with_a_similar_tag():
    template = HERMES.replace("assistant:{% endif %}", "assistant:<topic>{% endif %}")
    assert call_formats.probe(Model(tiny.make_tokenizer(), template=template).chat.renderer).startswith("<tool_call>{")


def test_the_names_of_the_parsers_are_those_of_vllm():
    assert call_formats.PARSERS.split() == sorted(ToolParserManager.list_registered())


@pytest.mark.parametrize("added", [[], ["<tool_call>", "</tool_call>"]])
def test_a_character_tokenizer(added):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([*sorted(set(string.punctuation) - set(tiny.VOCABULARY)), *added])
    model = Model(tokenizer, template=HERMES)
    reply = model.encode(model.reply([ASK, turn("", [FIRST])], TOOLS))
    assert model.parser().parse(model.prompt(), reply, TOOLS) == [FIRST]
    seam = model.seams.between(reply[-1], [FIRST], [result(0, "add", "{2}")], TOOLS)
    assert seam == model.encode("tool:{2}<end>assistant:")


CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "note": "7"}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
KIMI_CALL = '<|tool_call_begin|>functions.add:41<|tool_call_argument_begin|>{"a": 1, "note": "7"}<|tool_call_end|>'
SECTION = "<|tool_calls_section_begin|>{}<|tool_calls_section_end|>"
TO_ADD = "<|channel|>commentary to=functions.add <|constrain|>json<|message|>"


@pytest.mark.parametrize(
    ("family", "reply", "calls"),
    [
        ("qwen3", f"<think>{CALL}</think>Done.", []),
        ("qwen3", f"<think>{CALL}", []),
        ("qwen3", f"{CALL}</think>Done.", []),
        ("qwen3", f"<think>{CALL}</think>{CALL}", [FIRST]),
        ("qwen3", CALL.replace("7", "<think>"), [ToolCall("add", {"a": 1, "note": "<think>"})]),
        ("qwen3.5", XML_CALL, []),  # the prompt has opened the reasoning
        ("qwen3.5", f"</think>{XML_CALL.replace('add', 'other')}", [ToolCall("other", {"a": "1"})]),
        ("glm4.5", "<tool_call>add\n</tool_call>", [ToolCall("add", {})]),
        ("glm4.7", "<tool_call>add</tool_call>", []),  # the prompt has opened the reasoning
        ("glm4.7", "</think><tool_call>add</tool_call>", [ToolCall("add", {})]),
        ("kimi-k2", f"<think>{SECTION.format(KIMI_CALL)}</think>Done.", []),
        ("kimi-k2", f"<think>Add.</think>Now.{SECTION.format(KIMI_CALL)}<|im_end|>", [FIRST]),
        ("llama3.1", '{"name": "Ada", "age": 3}<|eot_id|>', []),
        ("llama3.1", '<|python_tag|>{"name": "add", "parameters": {}}<|eom_id|>', [ToolCall("add", {})]),
        ("gpt-oss", f"{TO_ADD}{json.dumps(FIRST.arguments)}<|call|>", [FIRST]),
        ("gpt-oss", "<|channel|>analysis<|message|>to=functions.add {}", []),
        ("gpt-oss", "<|channel|>final<|message|>42<|return|>", []),
    ],
)
def test_only_calls_outside_reasoning_count(family, reply, calls):
    model = Model(family)
    assert model.parser().parse(model.prompt(), model.encode(reply), TOOLS) == calls


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("qwen3", CALL.replace("}}", "}")),
        ("qwen3", CALL + '<tool_call>{"name": "add", "arguments": [1]}</tool_call>'),
        ("qwen3", CALL.replace('"add"', "3")),
        ("qwen3", CALL.replace("add", "\\ud800")),
        ("qwen3", CALL.replace("1", "NaN")),
        ("qwen3", CALL.replace("1", "[" * 5000)),
        ("qwen3.5", "</think><tool_call>add</tool_call>"),
        ("qwen3.5", f"</think>{XML_CALL[:42]}"),
        ("glm4.5", "<tool_call></tool_call>"),
        ("glm4.5", "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1"),
        ("glm4.7", "</think><tool_call>add<arg_key>a</arg_key><arg_value>1"),
        ("kimi-k2", SECTION.format("")),
        ("kimi-k2", SECTION.format(KIMI_CALL + KIMI_CALL.replace(":41", ""))),
        ("kimi-k2", SECTION.format(KIMI_CALL.replace("}", ""))),
        ("kimi-k2", SECTION.format(KIMI_CALL.removesuffix("<|tool_call_end|>"))),
        ("llama3.1", '{"name": "add", "parameters": {"a": }<|eot_id|>'),
        ("llama3.1", '{"name": "add", "parameters": [1]}<|eot_id|>'),
        ("gpt-oss", TO_ADD + '{"a": <|call|>'),
        ("gpt-oss", "<|message|><|channel|><|call|>"),
        ("deepseek-v3-0324", families.deepseek("tool calls begin", "tool calls end")),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_call_gives_one_error_and_no_log(family, reply, caplog):
    model = Model(family)
    parser, logger = model.parser(), logging.getLogger("vllm")
    logger.addHandler(caplog.handler)
    try:
        (call,) = parser.parse(model.prompt(), model.encode(reply), TOOLS)
    finally:
        logger.removeHandler(caplog.handler)
    assert (call.name, call.arguments, caplog.text) == ("", {}, "")
    assert call.error.startswith("Error: the tool call is malformed. ")


@pytest.mark.parametrize(
    ("family", "parser"),
    [
        ("glm4.5", "glm45"),
        ("glm4.7", "glm47"),
        ("kimi-k2", "kimi_k2"),
        ("qwen3.5", "qwen3_coder"),
        ("qwen3-vl", "hermes"),
    ],
)
def test_the_template_decides_the_parser(family, parser):
    assert call_formats.choose(Model(family).chat.renderer, None).parser == parser


def test_a_result_repeats_the_id_that_the_policy_gave_its_call():
    model = Model("kimi-k2")
    reply = model.encode(SECTION.format(KIMI_CALL + KIMI_CALL.replace("functions.add:41", "add:7")) + "<|im_end|>")
    calls = model.parser().parse(model.prompt(), reply, TOOLS)
    seam = model.seams.between(reply[-1], calls, [result(0, "add", "2"), result(1, "add", "3")], TOOLS)
    assert model.tokenizer.decode(seam) == (
        "<|im_system|>add<|im_middle|>## Return of functions.add:41\n2<|im_end|>"
        "<|im_system|>add<|im_middle|>## Return of add:7\n3<|im_end|><|im_assistant|>assistant<|im_middle|>"
    )


def test_the_calls_of_a_row_get_ids_that_name_their_tools():
    def called(*pairs):
        return chats.reply("", tool_calls=[chats.call(name) | {"id": id} for name, id in pairs])

    messages = [ASK, called(("add", "x"), ("clock", "y")), result(0, "clock", "noon", "y"), result(0, "add", "2", "x")]
    messages += [called(("add", "functions.add:9"), ("add", "x")), chats.said("tool", "3"), chats.said("tool", "4")]
    model = Model("kimi-k2", episodes=False)
    tokens, _ = model.chat.conversation(Row([*messages, chats.reply("42")], None, "", {}, TOOLS))
    ids = re.findall(r"functions\.(\w+:\d+)", model.tokenizer.decode(tokens))
    assert ids == ["add:0", "clock:1", "clock:1", "add:0", "add:9", "add:3", "add:9", "add:3"]


@every_family
def test_a_damaged_reply_raises_nothing_and_leaves_no_state(family):
    model, rng = Model(family), random.Random(0)
    parser, prompt = model.parser(), model.prompt()
    good = model.encode(model.reply([ASK, turn(family, [FIRST])], TOOLS))
    for _ in range(60):
        reply = list(good)
        at = rng.randrange(len(reply))
        reply[at : at + rng.randrange(4)] = rng.choices([*good, *range(len(model.tokenizer) + 9)], k=rng.randrange(3))
        calls = parser.parse(prompt, reply, TOOLS)
        assert parser.parse(prompt, good, TOOLS) == [FIRST]
        assert parser.parse(prompt, reply, TOOLS) == calls
        assert all(bool(call.name) != bool(call.error) for call in calls)
