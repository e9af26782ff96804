"""Rows in every format and recognised layout, and mistakes in them."""

import codecs
import datetime
import decimal
import gzip
import json
import os
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.support import tiny
from trainer import settings
from trainer.config import Config
from trainer.core import schema
from trainer.core.errors import UserError
from trainer.data import Dataset, Row, open_split, sources
from trainer.models import hub

ASK = [{"role": "user", "content": "q"}]
CHAT = [{"role": "system", "content": "s"}, *ASK]
REPLY = [{"role": "assistant", "content": "a"}]
TWO = [{"question": 'a, "b"\nc', "answer": "007"}, {"question": "é; 2", "answer": "1/2"}]
CSV = 'question,answer\n"a, ""b""\nc",007\né; 2,1/2\n'


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config(train, algorithm="grpo", **data):
    values = {"model": {"path": "m"}, "data": {"train": train, **data}, "algorithm": {"name": algorithm}}
    return schema.validate(Config, values)


def opened(train, split="train", **options):
    return open_split(config(train, **options), split)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
    else:
        tiny.make_data(path, content)
    return name


def rows_of(records, **options):
    return opened(write("rows.jsonl", records), **options)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"prompt": "q", "answer": 4, "level": 2}, Row(ASK, 4, "rows", {"level": 2})),
        ({"question": "q", "answer": "2 + 2 = 4\n#### 1,004"}, Row(ASK, "1004", "rows", {})),
        ({"question": "q", "answer": "a\n#### (1,2)"}, Row(ASK, "(1,2)", "rows", {})),
        ({"question": "q", "answer": "a\n####7"}, Row(ASK, "7", "rows", {})),
        ({"problem": "q", "expected_answer": "x", "prompt": None}, Row(ASK, "x", "rows", {})),
        ({"problem": "q", "solution": "s", "answer": "025"}, Row(ASK, "025", "rows", {"solution": "s"})),
        ({"Problem": "q", "Ground Truth": 3, "ID": 1}, Row(ASK, 3, "rows", {"ID": 1})),
        ({"messages": CHAT, "ground_truth": ["a", "b"]}, Row(CHAT, ["a", "b"], "rows", {})),
        ({"messages": CHAT + REPLY}, Row(CHAT, "a", "rows", {})),
        ({"messages": ASK + REPLY, "system": "s", "answer": 1}, Row(CHAT, 1, "rows", {})),
        ({"messages": json.dumps(CHAT), "answer": 1}, Row(CHAT, 1, "rows", {})),
        (
            {"prompt": CHAT, "data_source": "v", "reward_model": {"ground_truth": 0}, "extra_info": {"i": 1}},
            Row(CHAT, 0, "v", {"i": 1}),
        ),
    ],
)
def test_each_layout_becomes_a_row(name, record, row):
    rows = opened(write(name, [record]))
    assert (rows[0], rows.first_without_answer, rows.notices) == (row, None, [])


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"messages": CHAT + REPLY + ASK + REPLY, "prompt": "q"}, CHAT + REPLY + ASK + REPLY),
        ({"problem": "q", "generated_solution": "a", "expected_answer": "1"}, ASK + REPLY),
        ({"question": "q", "answer": "x\n#### 1"}, [*ASK, {"role": "assistant", "content": "x\n#### 1"}]),
        ({"prompt": CHAT, "completion": REPLY}, CHAT + REPLY),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}]}], "response": "a"}, ASK + REPLY),
    ],
)
def test_each_layout_becomes_a_conversation(record, messages):
    assert rows_of([record], algorithm="sft")[0].messages == messages


def test_tool_calls_lose_parquets_nulls_and_openais_quoting():
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x":1}'}}]}
    record = {"messages": [*ASK, call, {"role": "tool", "content": "r"}, *REPLY], "tools": '[{"name": "f"}]'}
    row = opened(write("rows.parquet", [record]), algorithm="sft")[0]
    assert (row.messages[0], row.messages[3], row.tools) == (*ASK, *REPLY, [{"name": "f"}])
    assert row.messages[1]["tool_calls"] == [{"function": {"name": "f", "arguments": {"x": 1}}}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("r.jsonl", codecs.BOM_UTF8 + "\r\n\r\n".join(map(json.dumps, TWO)).encode()),
        ("r.json", json.dumps(TWO, indent=1)),
        ("r.json", TWO),
        ("r.json.gz", gzip.compress(json.dumps(TWO).encode(), mtime=0)),
        ("r.parquet", TWO),
        ("r.csv", CSV),
        ("r.CSV.gz", gzip.compress(CSV.encode("utf-8-sig"), mtime=0)),
        ("r.csv", 'sep=;\r\n;Question;Answer\r\n0;"a, ""b""\nc";007\r\n;;\r\n1;"é; 2";1/2'),
        ("r.tsv", 'question\tanswer\n"a, ""b""\nc"\t007\né; 2\t1/2\n'.encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_each_format_gives_the_same_rows(name, content):
    expected = [Row([{"role": "user", "content": record["question"]}], record["answer"], "r", {}) for record in TWO]
    assert list(opened(write(name, content))) == expected


def test_unusual_values_reach_the_reward():
    record = {"prompt": "q", "answer": decimal.Decimal("1.50"), "day": datetime.date(2024, 1, 2), "blob": b"\xff"}
    assert opened(write("r.parquet", [record]))[0] == Row(ASK, "1.50", "r", {"day": "2024-01-02", "blob": b"\xff"})
    assert rows_of([{"prompt": "q", "answer": 10**30}])[0].ground_truth == 10**30


def test_the_first_row_without_an_answer_is_noted():
    rows = rows_of([{"prompt": "q", "answer": 1}, {"prompt": "q", "answer": float("nan")}, {"prompt": "q"}])
    assert rows.first_without_answer == "rows.jsonl:2"


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("r.jsonl", b"", "has no rows"),
        ("r.jsonl", b'{"prompt": "q"}\n\n{"prompt"', "r.jsonl:3 is not JSON"),
        ("r.jsonl", b"[1]", "r.jsonl:1 is not a JSON object"),
        ("r.jsonl", b'{"text": "q"}', r"has no prompt \(its columns: text\).*data.prompt_column"),
        ("r.jsonl", b'{"prompt": " "}', "give text, or a list of messages"),
        ("r.jsonl", [{"prompt": REPLY}], "ends with the assistant's turn"),
        ("r.jsonl", b'{"prompt": "q", "extra_info": 3}', "must be JSON objects"),
        ("r.jsonl", b'{"prompt": "\xe9"}', "is not UTF-8"),
        ("r.jsonl", '{"prompt": "q"}'.encode("utf-16"), "is UTF-16"),
        ("r.jsonl", b'{"prompt": "q", "x": ' + b"[" * 300 + b"]" * 300 + b"}", "nests deeper than 200"),
        ("r.jsonl", [{"prompt": "<video>", "videos": ["a.mp4"]}], "has `videos`"),
        ("r.jsonl", [{"prompt": str(ASK)}], "as text that is not JSON"),
        ("r.json", b'[\n{"prompt": "q"},\n{"prompt" 1}]', "r.json:3 is not JSON"),
        ("r.json", b'[{"prompt": "q"}, {}]', "r.json row 2 has no prompt"),
        ("r.parquet", [{"prompt": "q"}, {"prompt": None}], "r.parquet row 2 has no prompt"),
        ("r.parquet", b"PAR1", "is not readable Parquet"),
        ("r.csv", b'prompt,answer\n"a\nb",1\nc,1,000\n', "r.csv:4 has 3 cells"),
        ("r.csv", b"prompt,answer,\nc,1,000\n", "r.csv:2 has '000' in a column without a name"),
        ("r.csv", b'prompt,answer\n"a,1\nb,2\n', "r.csv:2 is not CSV"),
        ("r.csv", b"prompt,answer\na,1\n\xe9,2\n", "r.csv:3 is not UTF-8"),
        ("r.csv", b"prompt,prompt\na,b\n", "names the column `prompt` twice"),
        ("r.jsonl.gz", gzip.compress(b'{"prompt": "q"}\n' * 9, mtime=0)[:-9], "damaged gzip"),
        ("r.xlsx", b"PK", "is .xlsx, which is not read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_line(name, content, says):
    with pytest.raises(UserError, match=f"^data.train.*{says}"):
        opened(write(name, content))


@pytest.mark.parametrize(
    ("record", "says"),
    [
        ({"prompt": "q"}, "has no response .* data.response_column"),
        ({"messages": ASK + REPLY + REPLY}, "two assistant's turns in a row"),
        ({"messages": REPLY}, "nothing to learn"),
        ({"messages": [*ASK, REPLY[0] | {"content": " "}]}, "empty assistant's turn"),
        ({"messages": [*ASK, REPLY[0] | {"weight": 0}]}, "weight=0"),
    ],
)
def test_a_bad_conversation_is_refused(record, says):
    with pytest.raises(UserError, match=f"rows.jsonl:1 .*{says}"):
        rows_of([record], algorithm="sft")


def test_the_first_row_past_the_limit_is_refused(tmp_path):
    data = config(write("r.csv", CSV)).data
    with pytest.raises(UserError, match=r"r\.csv:4 is past the limit"):
        Dataset(sources.parts(data, "train", hub.DEFAULT), data, "train", False, tmp_path, False, max_rows=1)


def test_named_columns_win_and_held_out_data_may_have_the_recognised_ones():
    write("t.jsonl", [{"ask": "q", "prompt": "no", "meta": {"gold": 1}, "answer": 2}])
    options = {"eval": write("e.jsonl", [{"problem": "q", "answer": 3}]), "prompt_column": "ask"}
    training, held_out = (opened("t.jsonl", split, answer_column="meta.gold", **options) for split in ("train", "eval"))
    assert [(rows[0].messages, rows[0].ground_truth) for rows in (training, held_out)] == [(ASK, 1), (ASK, 3)]
    assert "e.jsonl has no `ask`" in held_out.notices[1]
    with pytest.raises(UserError, match=r"^data\.answer_column=gold: no file has such a column"):
        opened("t.jsonl", answer_column="gold", **options)


def test_a_named_column_is_never_swapped_for_another_within_a_file():
    both, one = {"prompt": "q", "gold": 1, "answer": 2}, {"prompt": "r", "answer": 2}
    assert rows_of([both, one], answer_column="gold").first_without_answer == "rows.jsonl:2"
    with pytest.raises(UserError, match="2 has `gold`, which the first row lacks"):
        rows_of([one, both], answer_column="gold")


def test_the_prompt_template_fills_double_braces_only_and_the_system_prompt_replaces():
    record = {"messages": CHAT, "hint": "{{ answer }}", "answer": 4}
    row = rows_of([record], prompt_template=r"{{prompt}} {{ hint }} \boxed{answer}", system_prompt="new")[0]
    assert [message["content"] for message in row.messages] == ["new", r"q {{ answer }} \boxed{answer}"]
    assert rows_of([{"a": 1, "b": 2}], prompt_template="{{a}}+{{b}}")[0].messages[0]["content"] == "1+2"
    with pytest.raises(UserError, match=r"1 has no `hnt` for data\.prompt_template"):
        rows_of([record], prompt_template="{{ hnt }}")
    with pytest.raises(UserError, match="would make every prompt the same"):
        config("t", prompt_template="Solve {prompt}")


def test_repeats_are_reported_and_can_be_dropped():
    records = [{"prompt": prompt, "answer": answer} for prompt, answer in ("a1", "b1", "a1", "b2", "b3", "c1")]
    kept, dropped = rows_of(records), rows_of(records, drop_repeats=True)
    for rows in (kept, dropped):
        assert "3 of 6 rows repeat an earlier prompt, and 1 prompt(s) have conflicting answers" in rows.notices[0]
    assert (len(kept), [row.messages[0]["content"] + row.ground_truth for row in dropped]) == (6, ["a1", "b1", "c1"])
    assert len(rows_of(records, algorithm="sft", drop_repeats=True)) == 5


def test_a_folders_test_files_are_never_trained_on():
    for name, rows in {"train-1": 2, "train-2": 3, "test-128": 4}.items():
        write(f"d/{name}.jsonl", rows)
    assert [row.data_source for row in opened("d")] == ["train-1"] * 2 + ["train-2"] * 3
    assert len(opened("d", "eval", eval="d")) == 4
    write("d/train-1.parquet", TWO)
    with pytest.raises(UserError, match="may be the same rows"):
        opened("d")


def test_lists_and_globs_keep_their_order_and_their_sources_apart():
    for name in ("b/test.jsonl", "a/test.jsonl", "c/x-00000-of-00002.parquet", "c/x-00001-of-00002.parquet"):
        write(name, TWO[:1])
    rows = opened(["c", "*/test.jsonl", "builtin:addition"])
    assert [row.data_source for row in rows][:5] == ["x", "x", "a/test", "b/test", "addition"]
    with pytest.raises(UserError, match="matches no file"):
        opened("z*.jsonl")


def test_paths_are_anchored_and_hub_ids_are_not(tmp_path):
    base = tmp_path / "[x]"
    write(f"{base}/own/set/a.jsonl", 1)
    given = ["org/set:main:test@v1", "own/set", "gone/a.jsonl", "own/*/a.jsonl"]
    values = {"data": {"train": given, "chat_template": "t/c.jinja"}, "teacher": {"path": "big"}}
    anchored = settings.anchor(values, base)
    assert anchored["data"]["train"][:3] == [given[0], f"{base}/own/set", f"{base}/gone/a.jsonl"]
    assert (anchored["data"]["chat_template"], anchored["teacher"]["path"]) == (f"{base}/t/c.jinja", f"{base}/big")
    assert len(opened(anchored["data"]["train"][3])) == 1


def test_content_and_not_path_or_time_identifies_the_data():
    rows = rows_of(3)
    os.utime("rows.jsonl", (0, 0))
    assert rows.fingerprint == opened("rows.jsonl").fingerprint == opened(write("other.jsonl", 3)).fingerprint
    assert rows_of(TWO).fingerprint != rows.fingerprint
    assert rows[2].ground_truth == "6"  # what is open is not touched by an edit
    assert not os.path.lexists("runs")


def test_the_built_in_task_holds_out_sums_in_both_orders():
    def pairs(split):
        task = opened("builtin:addition", split)
        words = (row.messages[-1]["content"].replace("?", " ").split() for row in task)
        found = [[int(word) for word in each if word.isdigit()] for each in words]
        assert [str(sum(pair)) for pair in found] == [row.ground_truth for row in task]
        return {frozenset(pair) for pair in found}

    assert len(pairs("train")) > len(pairs("eval")) > 10
    assert not pairs("train") & pairs("eval")
