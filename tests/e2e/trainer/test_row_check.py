"""The row check: a part that the chat template leaves out is refused or reported, by file and line."""

import itertools
import json
import random
import re

import jinja2
import pytest

from tests.support.chats import ask, call, read, reply, said, template
from trainer.core.errors import UserError
from trainer.data import row_check
from trainer.data.rendering import Renderer
from trainer.data.template import Tokenizer

TOKENS = {"<bos>": 0, "<end>": 1, "<extra>": 9}
CALLS = [ask(), reply(None, tool_calls=[call(city="Lima"), call(city="Bern")]), said("tool", "6"), said("tool", "12")]
# For each part, ways in which a template may lose it.
FLAWS = {
    "skip": [
        "m.role == 'tool'",
        "m.role == 'system' and not loop.first",
        "m.role == 'tool' and loop.previtem.role == 'tool'",
        "loop.revindex > 9",
        "'secret' in m.content",
        "m.content | length > 70",
    ],
    "reasoning": ["''", "m.reasoning_content if loop.revindex < 3"],
    "name": ["''", "m.name if m.role == 'user'"],
    "calls": ["(m.tool_calls or [])[:1]", "m.tool_calls if m.tool_calls and not m.content else []"],
    "arguments": ["''", "c.function.arguments | dictsort | first"],
    "tools": ["(tools or [])[:2]"],
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def renderer(text, config):
    return Renderer(Tokenizer({"default": text} if text else {}, {}, TOKENS, set(TOKENS)), config.data, 5)


def checked(text, records, algorithm="grpo", **data):
    config, rows = read(records, algorithm, **data)
    return row_check.check(rows, "train", renderer(text, config), algorithm == "sft")


def rendered(text, record, **data):
    config, rows = read([record], **data)
    return renderer(text, config).prompt(rows[0])


@pytest.mark.parametrize(
    ("text", "record", "algorithm", "says"),
    [
        (template(skip="m.role != 'user'"), {"messages": [said("developer", "d"), ask()]}, "grpo", "a `developer`"),
        (template(calls="(m.tool_calls or [])[:1]"), {"messages": [*CALLS, reply()]}, "sft", "leaves out a tool call"),
        (template(reasoning="''"), {"messages": [ask(), reply(reasoning_content="r")]}, "sft", "assistant says .*`r`"),
        (template(content="m.content[:40]"), {"messages": [ask(), reply("a" * 50)]}, "sft", "assistant says"),
        (template(content="m.content + ' ' * (1 // (m.content != 'x'))"), {"prompt": "x"}, "grpo", "refuses the row"),
        (template(), {"prompt": "<extra>"}, "grpo", "row holds the token <extra>, whose id is 9, .* only 5 rows"),
        (template(name="'<extra>' if m.role == 'tool'"), {"messages": CALLS}, "grpo", "writes the token <extra>"),
        (None, {"prompt": "q", "tools": [{"name": "f"}]}, "grpo", "never reads `tools`"),
        (None, {"prompt": "q", "system": "s"}, "grpo", "has no chat template"),
    ],
    ids=range(9),
)
def test_a_row_that_the_model_cannot_be_given_is_refused_however_late_it_comes(text, record, algorithm, says):
    plain = [{"prompt": "q", "response": "a"}] * 250
    with pytest.raises(UserError, match=f"^data.train: rows.jsonl:251: .*{says}"):
        checked(text, [*plain, record], algorithm)


@pytest.mark.parametrize(
    ("text", "messages", "says"),
    [
        (template(content="m.content.split('</think>')[-1]"), [ask(), reply("<think>r</think>a"), ask()], "reasoning"),
        (template(content="m.content.replace('/fast', '')"), [ask("a /fast b")], "shortens or rewrites a `user`"),
        (template(), [ask(audio="a.wav")], "leaves out `audio` of a `user` message"),
        (template().replace("{{ m.role }}", "{{ m.role == 'user' }}"), [said("system", "s"), ask()], "as it would"),
    ],
    ids=range(4),
)
def test_a_smaller_loss_gets_one_notice(text, messages, says):
    (notice,) = checked(text, [{"prompt": "q"}, {"messages": messages}, {"messages": messages}])
    assert notice.startswith("data.train: rows.jsonl:2: ") and says in notice


def test_quoting_trimming_and_unwritten_ids_are_no_loss():
    messages = [ask(' "é"\n'), reply("", tool_calls=[call(n=1, on=True)]), said("tool", "a\nb", tool_call_id="1")]
    assert checked(template(content="m.content | trim | tojson"), [{"messages": messages}]) == []


def test_a_mark_that_makes_a_message_too_long_for_the_template_is_no_loss():
    assert checked(template(skip="m.content | length > 20"), [{"prompt": "q" * 20}]) == []


def test_a_developer_is_the_system_only_where_the_template_has_no_such_role():
    record = {"messages": [said("developer", "d"), ask()]}
    assert rendered(template(), record).startswith("<bos>developer:d<end>")
    assert rendered(template(skip="m.role == 'developer'"), record).startswith("<bos>system:d<end>")


@pytest.mark.parametrize(
    ("arguments", "written"),
    [
        ("c.function.arguments | tojson", '{"city": "Lima"}'),
        ("' ' + c.function.arguments", ' {"city":"Lima"}'),
        ("c.function.arguments", '{"city":"Lima"}'),
    ],
)
def test_a_template_gets_the_arguments_in_the_form_that_it_writes(arguments, written):
    text = template(arguments=arguments)
    assert f"clock{written}clock" in rendered(text, {"messages": CALLS})
    assert checked(text, [{"messages": CALLS}]) == []


def test_a_template_prints_the_date_of_the_settings():
    text = "{{ strftime_now('%d %b %Y') }}" + template()
    assert rendered(text, {"prompt": "q"}, date="2020-02-03").startswith("03 Feb 2020<bos>")
    with pytest.raises(ValueError, match="is not a date"):
        read([], date="3/2/2020")


def random_rows(rng, count):
    """Return prompts in which the odd parts are rare. Each part has a word of its own: NEED… or WANT…"""
    numbers = itertools.count(10_000)

    def word(kind="NEED"):
        return f"{kind}{next(numbers)}"

    def rarely(value, share=0.02):
        return value if rng.random() < share else type(value)()

    def message(role):
        return said(
            role, word() + rarely(" secret", 0.003) + rarely(" pad" * 20, 0.003), **rarely({"name": word("WANT")})
        )

    def exchange():
        calls = [{"function": {"name": word(), "arguments": {"x": word()} | rarely({"y": word()}, 0.3)}} for _ in "ab"]
        calls = calls[: rng.randint(1, 2)]
        results = [said("tool", word()) for _ in calls]
        answer = message("assistant") | rarely({"reasoning_content": word("WANT")}, 0.1)
        return [*rarely([reply(rarely(word("WANT"), 0.3), tool_calls=calls), *results], 0.1), answer, message("user")]

    for _ in range(count):
        messages = [*rarely([message("system")], 0.3), message("user"), *rarely([message("system")], 0.005)]
        while rng.random() < 0.25:
            messages += exchange()
        yield {"messages": messages, "tools": rarely([{"name": word("WANT")} for _ in range(rng.randint(1, 3))])}


def test_the_check_finds_the_rows_that_rendering_every_row_would():
    outcomes = set()
    for seed in range(30):
        rng = random.Random(seed)
        text = template(**{part: rng.choice(FLAWS[part]) for part in rng.sample(sorted(FLAWS), rng.randint(0, 2))})
        records = [{"messages": [ask()], "tools": []}] * 200 + list(random_rows(rng, 120))
        reference, first = jinja2.Environment().from_string(text), {}
        for line, record in enumerate(records[200:], 201):
            written = reference.render(record)
            for word in re.findall(r"(?:NEED|WANT)\d+", json.dumps(record)):
                if word not in written:
                    first.setdefault(word[:4], f"data.train: rows.jsonl:{line}: ")
        if "NEED" in first:
            with pytest.raises(UserError, match=first["NEED"]):
                checked(text, records)
        else:
            found = checked(text, records)
            assert [notice[: len(first.get("WANT", ""))] for notice in found[:1]] == list(first.values()), seed
        outcomes.add(min(first, default="none"))
    assert outcomes == {"NEED", "WANT", "none"}
