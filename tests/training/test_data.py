"""Rows in every recognised layout, mistakes in them, and the order in which they are drawn."""

import codecs
import os

import pytest

from tests import tiny
from trainer.data import Row, open_dataset
from trainer.data.prompts import Prompts, encode
from trainer.errors import UserError

ASK = [{"role": "user", "content": "q"}]
CHAT = [{"role": "system", "content": "s"}, *ASK]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.make_tokenizer()


def dataset(tmp_path, rows):
    return open_dataset(str(tiny.make_data(tmp_path / "rows.jsonl", rows)), "train")


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"prompt": "q", "answer": 4, "level": 2}, Row(ASK, 4, "rows", {"level": 2})),
        ({"question": "q", "answer": "2 + 2 = 4\n#### 1,004"}, Row(ASK, "1004", "rows", {})),
        ({"problem": "q", "expected_answer": "x", "prompt": None}, Row(ASK, "x", "rows", {})),
        ({"messages": CHAT, "ground_truth": ["a", "b"]}, Row(CHAT, ["a", "b"], "rows", {})),
        (
            {"prompt": CHAT, "data_source": "v", "reward_model": {"ground_truth": 0}, "extra_info": {"i": 1}},
            Row(CHAT, 0, "v", {"i": 1}),
        ),
    ],
)
def test_each_layout_becomes_a_row(tmp_path, record, row):
    rows = dataset(tmp_path, [record])
    assert (rows[0], rows.unanswered) == (row, None)


def test_the_first_row_without_an_answer_is_noted(tmp_path):
    rows = dataset(tmp_path, [{"prompt": "q", "answer": 1}, {"prompt": "q"}, {"prompt": "q"}])
    assert rows.unanswered.endswith("rows.jsonl:2")


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"", "has no rows"),
        (b'{"prompt": "q"}\n\n{"prompt"', "rows.jsonl:3 is not JSON"),
        (b"[1]", "rows.jsonl:1 is not a JSON object"),
        (b'{"text": "q"}', r"has no prompt \(its columns: text\)"),
        (b'{"prompt": " "}', "give text, or a list of messages"),
        (b'{"prompt": [{"role": "assistant", "content": "a"}]}', "ends with the assistant's turn"),
        (b'{"prompt": "q", "extra_info": 3}', "must be JSON objects"),
        (b'{"prompt": "\xe9"}', "is not UTF-8"),
        ('{"prompt": "q"}'.encode("utf-16"), "is UTF-16"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, says):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(UserError, match=f"^data.train.*{says}"):
        open_dataset(str(tmp_path / "rows.jsonl"), "train")


def test_a_file_from_windows_is_read(tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(codecs.BOM_UTF8 + b'{"prompt": "a"}\r\n\r\n{"prompt": "q"}')
    rows = open_dataset(str(tmp_path), "train")
    assert [rows[index].messages[0]["content"] for index in range(len(rows))] == ["a", "q"]


def test_a_folders_test_files_are_never_trained_on(tmp_path):
    for name, rows in {"train-1": 2, "train-2": 3, "test-128": 4}.items():
        tiny.make_data(tmp_path / f"{name}.jsonl", rows)
    training = open_dataset(str(tmp_path), "train")
    assert [training[index].data_source for index in range(len(training))] == ["train-1"] * 2 + ["train-2"] * 3
    assert len(open_dataset(str(tmp_path), "eval")) == 4


def test_content_and_not_path_or_time_identifies_the_data(tmp_path):
    rows = dataset(tmp_path, 3)
    assert rows.fingerprint == open_dataset(str(tiny.make_data(tmp_path / "other.jsonl", 3)), "train").fingerprint
    os.utime(tmp_path / "rows.jsonl", (0, 0))
    assert rows[2].ground_truth == "6"
    assert dataset(tmp_path, 4).fingerprint != rows.fingerprint
    with pytest.raises(UserError, match="changed while the run was reading it"):
        rows[0]


def test_the_built_in_task_holds_out_sums_in_both_orders():
    def pairs(split):
        task = open_dataset("builtin:addition", split)
        words = (task[index].messages[-1]["content"].replace("?", " ").split() for index in range(len(task)))
        found = [[int(word) for word in each if word.isdigit()] for each in words]
        assert [str(sum(pair)) for pair in found] == [task[index].ground_truth for index in range(len(task))]
        return {frozenset(pair) for pair in found}

    assert len(pairs("train")) > len(pairs("eval")) > 10
    assert not pairs("train") & pairs("eval")


def test_each_epoch_has_every_prompt_once_and_a_position_is_the_whole_state(tmp_path, tokenizer):
    def draw(seed, position, count):
        return [prompt.index for prompt in Prompts(dataset(tmp_path, 8), tokenizer, 99, seed).draw(position, count)[0]]

    stream = draw(0, 0, 24)
    assert [sorted(stream[start : start + 8]) for start in (0, 8, 16)] == [list(range(8))] * 3
    assert stream[:8] != stream[8:16]
    assert stream != draw(1, 0, 24)
    assert (draw(0, 8, 4), draw(0, 13, 6)) == (stream[8:12], stream[13:19])
    assert draw(None, 6, 4) == [6, 7, 0, 1]


def test_long_prompts_are_skipped_and_counted(tmp_path, tokenizer):
    rows = dataset(tmp_path, [{"prompt": "x" * length} for length in (1, 50, 2)])
    prompts, position = Prompts(rows, tokenizer, 10, None).draw(0, 3)
    assert ([prompt.index for prompt in prompts], position) == ([0, 2, 0], 4)
    with pytest.raises(UserError, match="no prompt fits in 2 tokens"):
        Prompts(rows, tokenizer, 2, 0).draw(0, 1)


def test_a_prompt_has_one_bos_with_or_without_a_chat_template():
    tokenizer = tiny.make_tokenizer()
    assert tokenizer.decode(encode(tokenizer, CHAT)) == "<bos>s\nq\n="
    tokenizer.chat_template = None
    assert tokenizer.decode(encode(tokenizer, ASK)) == "<bos>q"
    with pytest.raises(UserError, match="has no chat template"):
        encode(tokenizer, CHAT)


def test_messages_that_the_chat_template_refuses_are_the_users_mistake():
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('System role not supported') }}"
    with pytest.raises(UserError, match="System role not supported"):
        encode(tokenizer, CHAT)
