"""Token ids of prompts and conversations, under templates with the habits of published ones."""

import itertools
import json

import pytest

from tests.support import chats, tiny
from tests.support.chats import ask, reply
from trainer.config import Data
from trainer.core.errors import UserError
from trainer.data import Row
from trainer.prompts.chat import Chat, TooLongError
from trainer.prompts.stream import PromptStream


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def template(turn, opening="<bos>assistant\n"):
    """`turn` writes the assistant's content and what ends it."""
    return (
        "{% for m in messages %}<bos>{{ m.role }}\n{% if m.role == 'assistant' %}"
        f"{turn}{{% else %}}{{{{ m.content | trim }}}}<end>{{% endif %}}{{{{ '\\n' }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    )


TRIMS = template("{{ m.content | trim }}<end>")
# Like Qwen3's: only the last turn keeps its reasoning, and a prompt may come with an empty one.
FORGETS = template(
    "{{ m.content.split('</think>')[-1] if not loop.last else m.content if '</think>' in m.content "
    "else '<think></think>' + m.content }}<end>",
    "<bos>assistant\n{{ '<think></think>' if enable_thinking is false }}",
)
# Like gpt-oss's: a call, an earlier turn and the last one each end in their own way.
CLOSES = "{{ tools | length if tools }}" + template(
    "{{ m.tool_calls[0].name + '<call>' if m.tool_calls else m.content + ('<eos>' if loop.last else '<end>') }}"
)


def make(text=tiny.TEMPLATE, **data):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_tokens(["<call>"], special_tokens=True)
    tokenizer.chat_template = text
    return Chat(tokenizer, Data(train="t", **data)), tokenizer


def row(*contents, system=None):
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
    return Row([{"role": "system", "content": system}] * bool(system) + messages, None, "s", {})


def learned(text, conversation, **data):
    chat, tokenizer = make(text, **data)
    tokens, trained = chat.conversation(conversation)
    if text:
        options = {"tools": conversation.tools, **data.get("chat_template_kwargs", {})}
        assert tokens == tokenizer.apply_chat_template(conversation.messages, **options)["input_ids"]
    runs = itertools.groupby(zip(tokens, trained, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for wanted, run in runs if wanted]


def test_a_prompt_has_one_bos_with_or_without_a_chat_template():
    chat, tokenizer = make()
    assert (tokenizer.decode(chat.prompt(row("q", system="s"))), chat.stop_tokens) == ("<bos>s\nq\n=", [tiny.END])
    chat, tokenizer = make(None)
    assert tokenizer.decode(chat.prompt(row("q"))) == "<bos>q"
    with pytest.raises(UserError, match="has no chat template"):
        chat.prompt(row("q", system="s"))


def test_messages_that_the_chat_template_refuses_are_the_users_mistake():
    with pytest.raises(UserError, match="System role not supported"):
        make("{{ raise_exception('System role not supported') }}")[0].prompt(row("q", system="s"))


@pytest.mark.parametrize(
    ("text", "conversation", "expected"),
    [
        (tiny.TEMPLATE, row("1", "2", "3", "4", system="s"), ["2<end>", "4<end>"]),
        (tiny.TEMPLATE, row("=2<end>\n", "2", "unanswered"), ["2<end>"]),
        (TRIMS, row(" user ", " assistant\n", "", "user"), ["assistant<end>", "user<end>"]),
        (FORGETS, row("1", "<think>x</think>2", "3", "<think>y</think>4"), ["2<end>", "<think>y</think>4<end>"]),
        (FORGETS, row("1", "2"), ["<think></think>2<end>"]),
        (CLOSES, row("1", "2", "3", "4"), ["2<end>", "4<eos>"]),
        (None, row("a", "b"), ["b<eos>"]),
    ],
    ids=["tiny", "lookalike", "trims", "forgets", "adds", "closes", "none"],
)
def test_the_assistants_words_and_end_of_turn_are_trained_on(text, conversation, expected):
    assert learned(text, conversation) == expected


def test_what_a_prompt_would_hold_already_is_not_trained_on():
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    assert learned(FORGETS, row("1", "2", "3", "4"), **options) == ["2<end>", "4<end>"]
    chat, tokenizer = make(FORGETS, **options)
    assert tokenizer.decode(chat.prompt(row("1"))).endswith("assistant\n<think></think>")


def test_calls_are_trained_on_but_not_their_results_or_a_greeting():
    ask, reply = row("1", "2").messages
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}
    conversation = Row([reply, ask, call, {"role": "tool", "content": "3"}, reply], None, "s", {}, [{"name": "f"}])
    assert learned(CLOSES, conversation) == ["f<call>", "2<eos>"]
    with pytest.raises(UserError, match="never reads `tools`"):
        learned(TRIMS, conversation)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (template("{{ m.content }}"), "ends a turn with no special token"),
        (template("{{ m.content }}{{ '<end>' if loop.last }}"), "ends a turn with no special token"),
        (template("{{ m.content.split('</think>')[-1] }}<end>"), "leaves out some of what the assistant says"),
        (template("{{ m.content }}<end>", "<bos>bot\n"), "opens a finished turn in another way"),
        (TRIMS.replace("in messages", "in messages[-2:]"), "leaves out, repeats or rewrites a message"),
    ],
    ids=range(5),
)
def test_a_template_that_cannot_be_masked_is_refused(text, says):
    with pytest.raises(UserError, match=says):
        learned(text, row("1", "2", "3", "<think>y</think>4"))


@pytest.mark.parametrize(
    ("text", "data", "says"),
    [
        (FORGETS, {"chat_template_kwargs": {"enable_thinkng": False}}, "never reads it; did you mean enable_thinking"),
        (TRIMS, {"chat_template_kwargs": {"add_generation_prompt": False}}, "is filled in for each row"),
        (None, {"chat_template_kwargs": {"a": 1}}, "has no chat template"),
        (None, {"system_prompt": "s"}, "has no chat template"),
        ("{{ messages[-1].content }}", {"system_prompt": "s"}, "leaves it out"),
        (None, {"chat_template": "/none.jinja"}, "cannot be read"),
    ],
    ids=range(6),
)
def test_a_setting_without_effect_is_refused(text, data, says):
    with pytest.raises(UserError, match=f"^data.{next(iter(data))}.*{says}"):
        make(text, **data)


@pytest.mark.parametrize("name", ["", "chat_template.jinja"])
def test_another_models_template_is_set_on_the_tokenizer(tmp_path, name):
    make(CLOSES)[1].save_pretrained(tmp_path)
    chat, tokenizer = make(None, chat_template=str(tmp_path / name))
    assert (tokenizer.chat_template, chat.stop_tokens) == (CLOSES, [tiny.EOS])


def test_another_models_template_must_not_need_other_special_tokens(tmp_path):
    added = {"9": {"content": "<stop>", "special": True}}
    saved = {"chat_template": template("{{ m.content }}<stop>"), "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(saved))
    with pytest.raises(UserError, match="writes <stop>, which is no token"):
        make(None, chat_template=str(tmp_path))


def from_file(record, algorithm="sft"):
    return chats.read([record], algorithm)[1][0]


@pytest.mark.parametrize(
    "mask",
    [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"train": "false"}, {"step_loss_mask": 0}, {"masked": True}],
    ids=str,
)
def test_a_masked_turn_is_read_but_not_trained_on(mask):
    conversation = from_file({"messages": [ask(weight=0), reply("lyon", **mask), ask(), reply("paris", weight=1)]})
    assert learned(TRIMS, conversation) == ["paris<end>"]


@pytest.mark.parametrize(
    ("text", "record", "expected"),
    [
        (TRIMS, {"messages": [ask(), reply("1"), ask(), reply("2")], "loss_mask": [0, 1, 0, 0]}, ["1<end>"]),
        (TRIMS, {"prompt": [ask(), reply("lyon"), ask()], "completion": [reply("paris")]}, ["paris<end>"]),
        (TRIMS, {"prompt": [ask(), reply("the sky is")], "completion": [reply(" blue.")]}, [" blue.<end>"]),
        (FORGETS, {"prompt": [ask(), reply("think ")], "completion": "think"}, ["think<end>"]),
        (None, {"prompt": [ask(), reply("1")], "completion": "2"}, ["2<eos>"]),
    ],
    ids=range(5),
)
def test_only_the_completion_or_the_listed_turns_are_trained_on(text, record, expected):
    assert learned(text, from_file(record)) == expected


@pytest.mark.parametrize("text", [tiny.TEMPLATE, TRIMS, FORGETS], ids=range(3))
def test_a_prefill_is_continued_as_transformers_would(text):
    chat, tokenizer = make(text)
    prompt = from_file({"prompt": [ask(), reply("step 1: ")], "answer": "1"}, "grpo")
    assert chat.prompt(prompt) == tokenizer.apply_chat_template(prompt.messages, continue_final_message=True).input_ids
    assert tokenizer.decode(chat.prompt(prompt)).rstrip().endswith("step 1:")


@pytest.mark.parametrize("text", [TRIMS, FORGETS, template("<think>\n{{ m.content }}<end>")], ids=range(3))
@pytest.mark.parametrize("prefill", ["<think>", "<think>\nso"])
def test_a_prefill_that_opens_the_reasoning_follows_the_header(text, prefill):
    chat, tokenizer = make(text)
    prompt = from_file({"prompt": [ask(), reply(prefill)], "answer": "1"}, "grpo")
    assert tokenizer.decode(chat.prompt(prompt)).endswith(f"<bos>assistant\n{prefill}")


def test_the_flag_of_a_turns_parts_masks_the_turn():
    parts = [{"type": "text", "text": text, "train": False} for text in "12"]
    assert learned(TRIMS, from_file({"messages": [ask(), reply(parts), ask(), reply("3")]})) == learned(
        TRIMS, from_file({"messages": [ask(), reply("12", weight=0), ask(), reply("3")]})
    )


def test_a_turn_without_an_end_learns_the_token_that_opens_the_next_message():
    """As in GLM-4.5."""
    text = (
        "{% for m in messages %}{{ {'user': '<end>', 'assistant': '<bos>', 'tool': '<call>'}[m.role] + m.content }}"
        "{{ m.tool_calls[0].name if m.tool_calls }}{% endfor %}{{ '<bos>' if add_generation_prompt }}"
    )
    chat, tokenizer = make(text)
    calls = reply("", tool_calls=[{"name": "f"}])
    for last, ending in ((reply("3"), "3<end>"), (calls, "f<call>")):
        messages = [ask(), reply("1"), ask(), calls, chats.said("tool", "2"), last]
        tokens, trained = chat.conversation(Row(messages, None, "s", {}))
        assert tokenizer.decode(list(itertools.compress(tokens, trained))) == f"1<end>f<call>{ending}"
    assert chat.stop_tokens == [tiny.END]


def test_a_prompt_may_open_the_reasoning_in_another_way_than_a_turn_without_any():
    """As in Nemotron 3."""
    turn = "{{ m.content if '<think>' in m.content else '<think></think>' + m.content }}<end>"
    conversation = row("1", "2", "3", "<think>\ny</think>4")
    assert learned(template(turn, "<bos>assistant\n<think>\n"), conversation) == ["</think>2<end>", "y</think>4<end>"]


def test_a_template_is_run_as_transformers_would_run_it():
    text = """
    {% set seen = namespace(count=0) %}{{ bos_token }}{{ tools | tojson(indent=1) }}{{ dict(b=1, a='<é>') | tojson }}
    {% for m in messages %}
        {% if m.role == 'system' %}{% continue %}{% endif %}
        {% generation %}{{ m.thinking }} {{ m.reasoning_content }} {{ m.content }}{% endgeneration %}
        {% set seen.count = seen.count + 1 %}
    {% endfor %}{{ seen.count }} {{ documents }} {{ style }} {{ dict.fromkeys('a') }}
    """
    chat, tokenizer = make({"default": "{{ messages }}", "tool_use": text}, chat_template_kwargs={"style": [1]})
    messages = [chats.said("system", "s"), ask(), reply(reasoning="r")]
    for tools in ([{"name": "f"}], None):
        expected = tokenizer.apply_chat_template(messages, tools, tokenize=False, style=[1])
        assert chat.renderer.render(messages, tools) == expected


@pytest.mark.parametrize("code", ["messages.append(1)", "namespace(_a=1)"])
def test_a_template_cannot_change_a_row_or_use_private_names(code):
    with pytest.raises(UserError, match="the chat template refuses the row"):
        make(f"{{{{ {code} }}}}{TRIMS}")[0].prompt(row("q"))


def test_a_row_that_fails_when_it_is_drawn_is_skipped_and_named_once():
    config, rows = chats.read([{"prompt": prompt} for prompt in ("1", "<call>", "9" * 70_000, "2")])
    tokenizer, reports = make()[1], []
    chat = Chat(tokenizer, config.data, vocabulary=len(tiny.VOCABULARY), max_tokens=10)
    stream = PromptStream(rows, chat, 10, None, report=reports.append)
    prompts, position = stream.draw(0, 4, range(4), lambda own, count: sorted(own))
    assert (sorted(prompt.index for prompt in prompts.values()), position) == ([0, 0, 3, 3], 8)
    (report,) = reports
    assert report.startswith("a row is skipped: rows.jsonl:2: the row holds the token <call>")
    with pytest.raises(TooLongError):
        stream[2]
