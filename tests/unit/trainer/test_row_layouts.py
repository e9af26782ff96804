"""ShareGPT's and Alpaca's layouts, prefills, and the notices about what parsing leaves out."""

import pytest

from tests.support.chats import ask, read, reply, said
from trainer import data
from trainer.core.errors import UserError

VERL = {"prompt": [ask()], "reward_model": {"style": "rule", "ground_truth": "1"}}
ALPACA = {"instruction": "add", "input": "1 2", "output": "3"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sharegpt(*turns, **columns):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in turns], **columns}


def notices(records, algorithm="grpo", own_reward=False, **settings):
    config, rows = read(records, algorithm, **settings)
    return data.notices(config, "train", rows, own_reward)


@pytest.mark.parametrize(
    ("record", "settings", "messages"),
    [
        (sharegpt(("system", "s"), ("human", "q"), ("gpt", "a")), {}, [said("system", "s"), ask(), reply()]),
        (sharegpt(("human", "q"), ("gpt", "a"), question="q"), {}, [ask(), reply()]),
        (
            sharegpt(("human", "q"), ("function_call", '{"name": "f", "arguments": {"x": 1}}'), ("observation", "r")),
            {},
            [
                ask(),
                reply("", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]),
                said("tool", "r"),
            ],
        ),
        (ALPACA, {}, [ask("add\n\n1 2"), reply("3")]),
        (ALPACA, {"response_column": "output"}, [ask("add\n\n1 2"), reply("3")]),
        (ALPACA, {"prompt_template": "{{ input }}: {{ prompt }}"}, [ask("1 2: add"), reply("3")]),
        (ALPACA, {"prompt_template": "{{ instruction }}: {{ input }}"}, [ask("add: 1 2"), reply("3")]),
        ({"instruction": "q", "output": "a"}, {"prompt_template": "{{ instruction }}{{ input }}"}, [ask(), reply()]),
        ({"Instruction": "q", "Input": "", "Output": 3}, {}, [ask(), reply("3")]),
        (
            ALPACA | {"input": None, "system": "s", "history": [["q", "a"]]},
            {},
            [said("system", "s"), ask(), reply(), ask("add"), reply("3")],
        ),
    ],
    ids=range(10),
)
def test_published_layouts_become_conversations_with_nothing_left_over(record, settings, messages):
    assert read([record], "sft", **settings)[1][0].messages == messages
    assert notices([record], "sft", **settings) == []


def test_the_last_reply_of_a_published_layout_is_the_ground_truth():
    _, rows = read([ALPACA, sharegpt(("human", "q"), ("gpt", "a"))])
    assert [(row.messages, row.ground_truth) for row in rows] == [([ask("add\n\n1 2")], "3"), ([ask()], "a")]


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_a_prompt_column_that_holds_the_whole_alpaca_example_is_left_out_by_name(algorithm):
    record = ALPACA | {"prompt": "### Instruction:\nadd\n### Input:\n1 2\n### Output:\n3"}
    row = read([record], algorithm)[1][0]
    assert (row.messages[0], row.ground_truth or row.messages[1]["content"]) == (ask("add\n\n1 2"), "3")
    (notice,) = notices([record], algorithm)
    assert "`prompt` (first in rows.jsonl:1)" in notice


@pytest.mark.parametrize(
    ("record", "settings"),
    [(ALPACA | {"prompt": "add: 1 2"}, {}), (ALPACA, {"prompt_template": "{{ instruction }}: {{ input }}"})],
)
def test_alpacas_output_is_the_ground_truth_of_a_prompt_from_elsewhere(record, settings):
    row = read([record], **settings)[1][0]
    assert (row.messages, row.ground_truth, row.extra_info["output"]) == ([ask("add: 1 2")], "3", "3")


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_null_and_empty_rows_of_published_files_are_skipped(algorithm):
    empty = [None, {}, dict.fromkeys(ALPACA), dict.fromkeys(ALPACA, ""), ALPACA | {"output": None}]
    empty += [{"conversations": None}, sharegpt(("human", "q"), ("gpt", None)), sharegpt(("human", None), ("gpt", "a"))]
    _, rows = read([ALPACA, *empty], algorithm)
    assert len(rows) == 1 and not (algorithm == "grpo" and rows.first_without_answer)
    assert rows.notices == ["data.train: 8 unusable row(s) are skipped; the first, rows.jsonl:2, is empty"]


def test_other_keys_of_a_contents_parts_are_kept_for_the_row_check():
    row = read([{"prompt": [ask([{"type": "text", "text": "q", "image": "a.png", "audio": None}])]}])[1][0]
    assert row.messages == [ask() | {"content.image": "a.png"}]


def test_the_flawed_rows_of_published_files_are_skipped_and_counted():
    flawed = [ALPACA | {"output": ""}, sharegpt(), sharegpt(("gpt", "a")), sharegpt(("human", "q"))]
    _, rows = read([ALPACA, *flawed, ALPACA | {"input": "2 1"}], "sft")
    assert [rows.where(index) for index in range(len(rows))] == ["rows.jsonl:1", "rows.jsonl:6"]
    assert rows.notices == [
        "data.train: 4 unusable row(s) are skipped; the first, rows.jsonl:2, has an empty assistant's turn"
    ]
    with pytest.raises(UserError, match=r"has no usable row: rows\.jsonl:1"):
        read(flawed, "sft")


@pytest.mark.parametrize(
    ("record", "says"),
    [
        (sharegpt(("narrator", "q")), "role is 'narrator'"),
        (sharegpt(("human", "q"), ("function_call", "f(1)")), "write it as a JSON object"),
        (ALPACA | {"history": ["qa"]}, "give a list of .question, reply. pairs"),
        ({"messages": [ask(), reply(weight=0.5)]}, "weight=0.5, but a turn is either trained on or not"),
        ({"messages": [ask(), reply(mask=True)]}, "use in both senses"),
        ({"messages": [ask(), reply([{"text": "a", "train": False}, {"text": "b"}])]}, "all its parts the same flag"),
        ({"messages": [ask(), reply([{"type": "reasoning", "text": "a"}])]}, "its type is 'reasoning'"),
    ],
    ids=range(7),
)
def test_a_row_whose_meaning_is_unclear_is_refused(record, says):
    with pytest.raises(UserError, match=f"rows.jsonl:1 .*{says}"):
        read([record], "sft")


@pytest.mark.parametrize(
    ("record", "kept", "truth", "says"),
    [
        (VERL | {"prompt": [ask(), reply()]}, True, "1", "continues as a prefill"),
        ({"prompt": [ask(), reply()], "completion": "c"}, True, "c", "continues as a prefill"),
        ({"messages": [ask(), reply(prefix=True)], "answer": "1"}, True, "1", "continues as a prefill"),
        ({"messages": [ask(), reply()], "answer": "1"}, False, "1", "is left out, because the row has another"),
        ({"prompt": [ask(), reply()], "response": "a"}, False, "a", "is read as the ground truth"),
        ({"prompt": [ask(), reply()]}, False, "a", "is read as the ground truth"),
        ({"messages": [ask(), reply(reasoning_content="r")]}, False, "a", "`reasoning_content` in its final"),
    ],
    ids=range(7),
)
def test_a_final_assistants_turn_is_a_prefill_or_a_notice_says_what_became_of_it(record, kept, truth, says):
    row = read([record])[1][0]
    assert (len(row.messages) == 2, row.ground_truth) == (kept, truth)
    (notice,) = notices([record])
    assert says in notice


def test_columns_that_nothing_reads_are_named_with_their_first_row():
    records = [
        {"Body": "A bowl holds 9 pears, and 4 are eaten.", "Question": "How many pears are left?", "Answer": 5.0},
        {"question": "Which of these is a mammal?", "choices": ["trout", "otter", "wren"], "answer": 1},
        {"system_prompt": "Count in base 2.", "question": "What is 1 + 1?", "answer": "10"},
        {"prompt": "What is 2 + 2?", "answer": "4", "chat_template_kwargs": {"enable_thinking": False}},
    ]
    system, variables, unread = notices(records)
    assert "rows.jsonl:3 has `system_prompt`" in system and "rows.jsonl:4 has `chat_template_kwargs`" in variables
    assert "`Body` (first in rows.jsonl:1), `choices` (first in rows.jsonl:2);" in unread
    assert notices(records, own_reward=True) == [system, variables]
    assert notices(records[:1], prompt_template="{{ Body }} {{ Question }}") == []


@pytest.mark.parametrize(
    ("record", "options", "says"),
    [
        (VERL | {"agent_name": "tool_agent"}, {}, "has `agent_name`, which never reaches the model; tools are not run"),
        (VERL | {"extra_info": {"tools_kwargs": {"f": {}}}}, {}, "has `extra_info.tools_kwargs`"),
        (VERL | {"reward_model": {"ground_truth": "1", "unit": "m"}}, {}, "has `reward_model.unit`, which reaches"),
        (VERL | {"n": 1, "extra_info": {"n": 2}}, {}, "has `n`, which reaches neither"),
        (VERL | {"hint": "h"}, {"prompt_template": "{{ hint }}"}, "data.prompt_template leaves it out"),
        (VERL | {"prompt": [said("system", "s"), ask()]}, {"system_prompt": "t"}, "data.system_prompt replaces"),
        (ALPACA, {"algorithm": "sft", "prompt_column": "instruction", "response_column": "output"}, "`input`"),
        ({"prompt": "2 \times 3", "answer": 6}, {}, r"holds a tab (`\t`) where `\times` was probably meant"),
        ({"prompt": "q", "answer": "\frac12"}, {}, r"holds a form feed (`\f`) where `\frac`"),
        (VERL, {"prompt_template": "{{ prompt }} \boxed{}"}, r"data.prompt_template holds a backspace (`\b`)"),
        (VERL, {"system_prompt": "Use \text{}"}, r"data.system_prompt holds a tab"),
    ],
    ids=range(11),
)
def test_one_notice_names_what_is_left_out_or_misread(record, options, says):
    (notice,) = notices([record], own_reward=True, **options)
    assert says in notice


def test_code_tables_and_empty_columns_get_no_notice():
    code = "def f():\n\ttext = 1\n\teq = 2\r\n\treturn text\nequal\tto\tan\n\x1b[0m"
    assert notices([VERL | {"prompt": code, "note": "", "agent_name": "single_turn_agent"}]) == []


def test_an_agent_loop_of_the_users_own_is_named():
    (notice,) = notices([VERL | {"agent_name": "mine"}], own_reward=True)
    assert "has `agent_name` 'mine', but verl's agent loops are not run" in notice
