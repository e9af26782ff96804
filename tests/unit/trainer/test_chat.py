"""Token ids of prompts and conversations, under templates with the habits of published ones."""

import itertools
import json

import pytest

from tests.support import tiny
from trainer.config import Data
from trainer.core.errors import UserError
from trainer.data import Row
from trainer.prompts.chat import Chat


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
