"""The HTML page, from run directories as the trainer leaves them."""

import json
import random
import re
import shutil
import tracemalloc
from html.parser import HTMLParser

import pytest

from launcher.commands.report import charts
from launcher.config import settings
from launcher.runs import Run
from launcher.runs.history import History
from tests.support import stored_metrics
from tests.support.stored_metrics import CUT_OFF, OWN_REWARD, rewards
from trainer.core import schema

MARKUP = '</pre><script>alert("1")</script><img src=x onerror=y>'
HEALTHY = {"train/reward": 0.5, "train/prob_error": 1.01, "train/lr": 1e-6, "train/response_tokens": 51200}
HEALTHY |= {"eval/accuracy": 0.25, "time/step": 100, "time/generate": 50, "time/train": 45, "time/handover": 5}


def make(user, name, *arguments, metrics=(), train_gib=60, causes=("completed",), gates=()):
    run = Run(user.folder / "runs" / name)

    def write(path, text):
        user.write(f"runs/{name}/{path}", text)

    write("config.yaml", settings.dump(user.settings("recipe=r.yaml", "cluster=h100", "train.steps=3", *arguments)))
    run.write_record({"cluster": "h100", "steps": 3, "gates": list(gates), "history": [{"time": 0}]})
    rows = ({"step": step} | HEALTHY | dict(metrics) for step in (1, 2, 3))
    write("metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    for number, cause in enumerate(causes, 1):
        note = f"job=7\nnodes=n1\nranks=8\nstart={1000 * number}\nend={1000 * number + 250}\ncause={cause}\n"
        write(f"attempts/{number:04}/attempt", note)
        write(
            f"logs/attempt-{number:04}.log", f"0: phases: generate 50.0 s 62.50 GiB, train 45.0 s {train_gib}.00 GiB\n"
        )
    answer = {"prompt": [{"role": "user", "content": MARKUP}], "response": MARKUP, "ground_truth": MARKUP}
    write("samples/train-000003.jsonl", "".join(json.dumps(answer | {"reward": r}) + "\n" for r in (0, None, 1)))
    write("completed", "")


class Page(HTMLParser):
    def __init__(self, user, *runs):
        super().__init__()
        self.tags, self.attributes, self.words = set(), set(), []
        self.source = (user.folder / user("report", *runs).stdout.strip()).read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.words += data.split()

    def section(self, first, following=None):
        text = " ".join(self.words).rpartition(f" {first} ")[2]
        return text.partition(f" {following} ")[0] if following else text

    def panel(self, title):
        """Return the HTML of the one chart with this title."""
        (figure,) = re.findall(rf"(?s)<figure><figcaption><b>{re.escape(title)}</b>.*?</figure>", self.source)
        return figure

    def curves(self, title):
        """Return the values of each curve in a chart, by step."""
        lines = self.panel(title).split("<polyline")[1:]
        return [{int(step): float(y) for step, y in re.findall(r"<title>step (\d+): (.*?)<", line)} for line in lines]


def test_the_page_opens_with_the_diagnosis_of_status_and_its_curves(user):
    stored_metrics.make(user, "run", [CUT_OFF | {"train/reward_faults": 3}] * 6)
    page, found = Page(user, "run"), json.loads(user("status", "run", "--json").stdout)["diagnosis"]
    said = " ".join(f"Not learning. {each['message']} {each['remedy']}" for each in found).replace("`", "")
    assert len(found) == 2 and page.section("Diagnosis", "Run State") == said
    assert re.findall("<h2>(.*)</h2>", page.source)[:3] == ["Diagnosis", "Tuning", "Curves"]
    assert not re.search("truncated|signal", page.section("Tuning", "Curves"))
    first = {"Reward": 0, "Responses cut off": 0.98, "Responses with zero advantage": 1, "Reward faults": 3}
    first |= {"Tokens per response": 100, "Entropy": 0.8}
    assert re.findall("<figcaption><b>(.*?)<", page.source)[:6] == list(first)
    assert {title: page.curves(title)[0][6] for title in first} == first


def test_a_run_that_has_learned_is_not_accused(user):
    top = stored_metrics.ALL_RIGHT | {"train/truncated_share": 1}
    stored_metrics.make(user, "run", rewards(0.2, 0.6) + [top] * 10, OWN_REWARD)
    page = Page(user, "run")
    assert page.section("Diagnosis", "Run State") == "The reward has risen from 0.200 to 1.000."
    assert page.section("Tuning", "Curves") == (
        "At a reward of 1.000, 100% of the responses have nothing more to teach. If the task is solved, stop here or "
        "go on with harder data."
    )


def test_a_logged_response_length_is_preferred_to_the_derived_one(user):
    stored_metrics.make(user, "run", [{}, {"train/response_length": 7}])
    assert Page(user, "run").curves("Tokens per response") == [{1: 100, 2: 7}]


def test_sources_share_a_panel_and_so_do_the_parts_of_a_reward(user):
    row = {"train/a/b/reward": 0.1, f"train/{MARKUP}/reward": 0.9, "eval/x/reward": 0.2, "eval/y/reward": 0.3}
    row |= {"train/reward/acc": 0.4, "train/reward/reward": 0.5, "train/reward/words": 300, "eval/x/reward/reward": 1}
    row |= {f"train/many{number}/prompts": number for number in range(11)}
    stored_metrics.make(user, "run", [row])
    page = Page(user, "run")
    assert page.curves("Reward by source") == [{1: 0.9}, {1: 0.1}] and "</svg>a/b<" in page.panel("Reward by source")
    assert page.curves("Evaluation: reward by source") == [{1: 0.2}, {1: 0.3}]
    assert page.curves("Parts of the reward") == [{1: 0.4}, {1: 0.5}]
    assert page.curves("Parts of the reward: words") == [{1: 300}]
    assert len(re.findall(r"</svg>many\d+<", page.source)) == 11 and not page.tags & {"script", "img"}


def test_a_reward_above_0_is_not_called_an_accuracy(user):
    row = {"eval/accuracy": 1, "eval/reward": 0.56}
    stored_metrics.make(user, "plain", [row], OWN_REWARD)
    stored_metrics.make(user, "acc", [row | {"eval/reward/acc": 1}], OWN_REWARD)
    plain, acc = Page(user, "plain"), Page(user, "acc")
    assert " 0.560 - " in plain.section("Run State", "Tuning") and " 0.560 100.0% " in acc.section("Run State")
    assert plain.curves("Evaluation: share with a reward above 0") == acc.curves("Evaluation: accuracy") == [{1: 1}]


def test_seeds_are_averaged_with_their_spread(user):
    for seed, values in enumerate([(0, 0.2, 0.9), (0.1, 0.4, 0.7), (0.2, 0.6)]):
        stored_metrics.make(user, f"s{seed}", rewards(*values), f"seed={seed}")
    stored_metrics.make(user, "again", rewards(0.5), "seed=0")
    stored_metrics.make(user, "faster", rewards(0.6), "seed=3", "train.lr=1e-5")
    page = Page(user, "s0", "again", "s1", "faster", "s2")
    assert page.curves("Reward") == [{1: 0.1, 2: 0.4, 3: 0.8}, {1: 0.5}, {1: 0.6}]
    assert re.search(r"s0 and 2 more seeds mean [^0]* 0\.400 ± 0\.200", page.section("Run State", "Tuning"))
    (band,) = re.findall(r'<polygon [^>]* points="(.*?) "', page.panel("Reward"))
    heights = [(charts.BOTTOM - float(point.split(",")[1])) / (charts.BOTTOM - charts.TOP) for point in band.split()]
    assert heights == pytest.approx([0.2, 0.6, 0.9, 0.7, 0.2, 0])


def test_a_fork_is_drawn_with_its_parent_as_long_as_that_is_there(user):
    parent = stored_metrics.make(user, "old", rewards(0.1, 0.2, 0.3, 0.4))
    stored_metrics.make(user, "new", rewards(0.1, 0.2, 0.7), f"from={parent.folder}@2", "train.lr=3e-6")
    both = [{1: 0.1, 2: 0.2, 3: 0.3, 4: 0.4}, {2: 0.2, 3: 0.7}]
    page = Page(user, "new")
    assert page.curves("Reward") == Page(user, "old", "new").curves("Reward") == both
    differences = f"Key new old (parent) from {parent.folder}@2 null train.lr 3e-06 1e-06"
    assert page.section("Settings that differ", "Curves") == differences
    stored_metrics.write_steps(parent, [{"time/unix": 99}] * 4)  # another run has taken the name
    replaced = Page(user, "new")
    shutil.rmtree(parent.folder)
    for alone in (replaced, Page(user, "new")):
        assert alone.curves("Reward") == [{1: 0.1, 2: 0.2, 3: 0.7}] and 'class="fork"' in alone.panel("Reward")
        assert "new from old at step 2" in alone.section("Run State", "Tuning")


def test_the_page_is_whole_and_shows_text_as_text(user):
    make(user, "a<b>", f"data.system_prompt={MARKUP}", causes=("preempted", "completed"), gates=["train/lr@3 > 1"])
    make(user, "other", "train.lr=3e-6")
    page = Page(user, "a<b>", "other")
    assert not page.tags & {"script", "img", "link"} and not page.attributes & {"src", "href", "onerror"}
    assert "url(" not in page.source and "a&lt;b&gt;" in page.source
    assert page.section("Responses").count(MARKUP) == 2 * 3 * 3
    assert re.findall(r"Reward (\w+) ground", page.section("Responses"))[:3] == ["1", "0", "none"]
    differences = f"Key a<b> other data.system_prompt {MARKUP} null train.lr 1e-06 3e-06"
    assert page.section("Settings that differ", "Curves") == differences
    assert page.source.count("<polyline") == 2 * 6 and "<title>step 3: 100</title>" in page.source
    assert "generate 50.00 50% 62.50 train 45.00 45% 60.00" in page.section("Time and memory by phase")
    assert 'class="preempted" style="left: 0.0%; width: 20.0%"' in page.source
    assert 'class="completed" style="left: 80.0%; width: 20.0%"' in page.source
    assert "train/lr@3 > 1 failed 1e-06" in page.section("Gates")


def test_episodes_of_every_rank_are_shown_as_escaped_conversations(user):
    make(user, "run")
    conversation = [
        {"role": "assistant", "content": "<tool_call>add</tool_call>", "reward": 0.5},
        {"role": "tool", "name": MARKUP, "content": MARKUP},
        {"role": MARKUP, "content": "\x1b[2J"},
    ]
    episode = {"prompt": [{"role": "user", "content": "Add."}], "response": "joined", "conversation": conversation}
    for rank, more in enumerate([{"end": "failed", "error": MARKUP}, {"reward": 2, "turns": 1, "end": "max_turns"}]):
        user.write(f"runs/run/samples/train-000004.round-00.rank-{rank:05}.jsonl", json.dumps(episode | more) + "\n")
    page = Page(user, "run")
    messages = f"user Add. assistant (reward 0.5) <tool_call>add</tool_call> tool {MARKUP} {MARKUP} {MARKUP} \\x1b[2J"
    expected = f"Reward 2 turns 1; end max_turns {messages} Reward none end failed {MARKUP} {messages}"
    assert page.section("Training, step 4", "Training, step 3") == expected
    assert not page.tags & {"script", "img", "tool_call"}


def test_a_long_episode_keeps_its_ends_and_its_short_messages_on_a_small_page(user):
    make(user, "run")
    conversation = [{"role": "user", "content": f"<{turn}" + "x" * 9000 * (turn % 2) + ">"} for turn in range(300)]
    user.write("runs/run/samples/train-000003.jsonl", json.dumps({"conversation": conversation}) + "\n")
    text = Page(user, "run").section("Responses")
    assert "user <0> user <1xxx" in text and "[260 message(s) left out] user <280>" in text and text.endswith("xxx>")
    assert 11_000 < len(text) < 14_000


@pytest.mark.parametrize(
    ("arguments", "options", "advice"),
    [
        ((), {}, "Nothing in the metrics calls for a change."),
        ((), {"metrics": {"train/prob_error": 1.2}}, "train/prob_error is 1.200"),
        (
            (),
            {"metrics": {"train/truncated_share": 0.4}},
            "40% of the responses are truncated at rollout.max_new_tokens=1024",
        ),
        ((), {"metrics": {"train/zero_advantage_share": 0.9, "train/all_right_prompts": 50}}, "so use harder data"),
        (
            (OWN_REWARD,),
            {"metrics": {"train/zero_advantage_share": 0.9, "train/all_right_prompts": 50}},
            "the rewards within a group were all equal",
        ),
        ((), {"metrics": {"train/ended/max_turns": 0.1, "train/ended/failed": 0.01}}, "Nothing in the metrics"),
        ((), {"metrics": {"train/ended/max_turns": 0.5}}, "50% of the episodes are cut off at rollout.max_turns=8"),
        ((), {"metrics": {"train/ended/max_episode_tokens": 0.3}}, "longer context, or lower rollout.max_observation"),
        (
            ("environment=game.py:Game", "rollout.max_episode_tokens=2000"),
            {"metrics": {"train/ended/max_episode_tokens": 0.3}},
            "Raise rollout.max_episode_tokens (now 2000)",
        ),
        ((), {"metrics": {"train/ended/failed": 0.05}}, "raise scoring.timeout_seconds (now 60)"),
        ((), {"metrics": {"train/clipped_share": 0.3}}, "Lower train.lr (now 1e-06)"),
        ((), {"metrics": {"train/reward_faults": 2}}, "6 reward call(s) failed"),
        ((), {"metrics": {"train/reward_faults": 2, "train/a/b/reward_faults": 2}}, "(by data source: 6 of a/b)"),
        (("rollout.tp=2",), {"metrics": {"time/generate": 80}}, "lower rollout.tp (now 2)"),
        (("rollout.gpus=4",), {"metrics": {"time/wait": 30}}, "Raise rollout.gpus (now 4)"),
        (("rollout.gpus=4",), {"metrics": {"time/generate": 9}}, "Lower rollout.gpus (now 4)"),
        ((), {"metrics": {"time/handback": 20}}, "Weight sync and onloading take 25%"),
        ((), {"metrics": {"time/score": 20}}, "Raise scoring.workers"),
        (("train.recompute=true",), {"train_gib": 30}, "set train.recompute=false"),
        (("train.tp=2",), {"metrics": {"time/train_mfu": 0.1}}, "lower train.tp (now 2)"),
        ((), {"causes": ("time_limit", "completed")}, "A longer time="),
    ],
)
def test_advice_follows_the_metrics_and_names_real_settings(user, arguments, options, advice):
    make(user, "run", *arguments, **options)
    text = Page(user, "run").section("Tuning", "Curves")
    assert advice in text
    assert set(re.findall(r"\b[a-z]+\.[a-z_]+", text)) <= set(schema.keys(settings.Training))


def test_advice_names_only_what_the_run_could_use(user):
    make(user, "pupil", "algorithm.name=distillation", "teacher.path=model", metrics={"time/generate": 80})
    text = Page(user, "pupil").section("Tuning", "Curves")
    assert "Generation takes 80%" in text and "rollout.gpus" not in text

    user.write("agent.py", "def run(base_url): return 1\n")
    make(user, "agent", "agent=agent.py:run", metrics={"time/generate": 80})
    text = Page(user, "agent").section("Tuning", "Curves")
    assert "set rollout.gpus" in text and "rollout.partial" not in text

    for backend in ("megatron", "fsdp"):
        make(user, backend, f"train.backend={backend}", train_gib=30, causes=("out_of_memory",))
        user.write(f"runs/{backend}/attempts/0001/failure", "cause=out_of_memory\nerror=in train\n")
        (user.folder / f"runs/{backend}/completed").unlink()
        user.write(f"runs/{backend}/jobs", "7 submitted\n")
        with (user.folder / f"runs/{backend}/attempts/0001/attempt").open("a") as note:
            note.write("next=none\n")
        text = Page(user, backend).section("Tuning", "Curves")
        assert "ran out of memory" in text and "memory is left unused" not in text
        assert ("cost: set train.optimizer_on_host" in text) == ("train.pp" in text) == (backend == "megatron")


def test_the_speed_leaves_out_the_first_step_as_a_suite_does(user):
    make(user, "run")
    rows = ({"step": step, "time/tokens_per_second_per_gpu": 100 * step} for step in (1, 2, 3))
    user.write("runs/run/metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    assert " 250.0 " in Page(user, "run").section("Share in training steps", "Tuning")


def test_an_evaluation_has_its_own_metrics_and_none_of_training(user):
    make(user, "exam", "eval.only=true", "data.eval=data.jsonl")
    row = {"step": 0, "eval/accuracy": 0.4, "eval/pass@32": 0.7, "eval/response_length": 900, "time/step": 5}
    user.write("runs/exam/metrics.jsonl", json.dumps(row) + "\n")
    page = Page(user, "exam")
    assert page.section("Share in training steps", "Tuning").endswith("40.0% - 0.56 -")
    assert "<title>step 0: 0.7</title>" in page.source and "<title>step 0: 900</title>" in page.source
    assert page.section("Tuning", "Curves") == "The run has no training steps to base advice on."


def test_a_long_run_gives_a_small_page_that_shows_every_spike(user):
    make(user, "run")
    values = {1234: 900, 4321: -900}
    rows = ({"step": step, "train/loss": values.get(step, step % 7)} for step in range(5000))
    user.write("runs/run/metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    (line,) = re.findall(r'<polyline .* points="(.*) "', Page(user, "run").source)
    points = [tuple(map(float, point.split(","))) for point in line.split()]
    assert len(points) <= 602 and points == sorted(points, key=lambda point: point[0])
    # The axes span steps 0 to 5000 and values -1000 to 1000.
    assert [point for point in points if abs(point[1] - 90) > 1] == [(128.8, 18.0), (306.0, 162.0)]


def test_thinning_keeps_the_ends_and_the_extremes_of_every_stretch():
    chance = random.Random(0)
    points = [(step, chance.gauss()) for step in range(7, 3007)]
    kept = charts.thinned(points)
    assert (kept[0], kept[-1]) == (points[0], points[-1]) and set(kept) <= set(points)
    for start in range(0, 3000, 10):
        assert {pick(points[start : start + 10], key=lambda point: point[1]) for pick in (min, max)} <= set(kept)


def test_metrics_take_less_memory_than_their_file(tmp_path):
    chance, path = random.Random(0), tmp_path / "metrics.jsonl"
    rows = ({"step": step} | {name: chance.random() for name in HEALTHY} for step in range(1000))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    tracemalloc.start()
    try:
        assert len(History(path).names) == len(HEALTHY) + 1
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size
    finally:
        tracemalloc.stop()


def test_damaged_lines_are_named_and_the_others_are_shown(user):
    make(user, "run")
    good = ['{"step": 3, "train/loss": 5}', '{"step": 1, "train/loss": 1}', "", '{"step": 3, "train/loss": 3}']
    odd = [f'{{"step": 2, "train/loss": {value}}}' for value in ("7", '"x"', "NaN", "1e308", "9" * 400)]
    damaged = ['{"step": 4, "tra', "\0" * 99, "[1]", '{"step": "5"}', '{"step": 1e99}', "[" * 20_000]
    user.write("runs/run/metrics.jsonl", "\n".join([*odd, *damaged, *good, '{"step": 9, "being writ']))
    user.write("runs/run/samples/train-000003.jsonl", '\0\0\n[1]\n{"response": "whole", "reward": 1}\n{"resp')
    notice = "metrics.jsonl:6: is not a JSON object with a `step`; 6 such line(s) are left out"
    assert notice in user("report", "run").stderr
    page = Page(user, "run")
    assert notice in " ".join(page.words) and "whole" in page.section("Responses")
    assert re.findall(r"<title>(step .*?)<", page.source) == ["step 1: 1", "step 3: 3"]


@pytest.mark.parametrize("name", ["run.json", "config.yaml"])
def test_a_damaged_run_is_named_and_the_others_are_shown(user, name):
    make(user, "good")
    make(user, "bad")
    user.write(f"runs/bad/{name}", "")
    assert re.search(f"notice: bad is left out: .*bad/{name}", user("report", "bad", "good").stderr)
    page = Page(user, "bad", "good")
    assert "bad is left out" in page.source and "<title>step 3: 100</title>" in page.source
    assert f"bad/{name}" in user("report", "bad", code=2).stderr


def test_a_run_with_an_empty_attempt_note_is_shown_with_a_notice(user):
    make(user, "run")
    user.write("runs/run/attempts/0001/attempt", "")
    assert "0001/attempt: is damaged" in user("report", "run").stderr
    assert "<title>step 3: 100</title>" in Page(user, "run").source


def test_a_run_without_metrics_and_a_bad_target(user):
    user("submit", "name=bare", "--wait", "--", "true")
    assert "There are no metrics to draw" in Page(user, "bare").source
    assert (user.folder / "runs/bare/report.html").exists()
    assert "ends in .html" in user("report", "bare", "--to", "runs/bare/config.yaml", code=2).stderr
    assert "cannot be written" in user("report", "bare", "--to", "nowhere/r.html", code=2).stderr
    assert "is not a run's name" in user("report", "bare", "nothing", code=2).stderr


@pytest.mark.parametrize(("low", "high"), [(0, 0), (1, 1), (1e-6, 1e-6), (-3, 7e9), (1, 1 + 1e-12), (-0.3, -0.1)])
def test_an_axis_holds_its_values_and_has_distinct_labels(low, high):
    ticks = charts.ticks(low, high, min_gap=max(abs(low), abs(high)) * 1e-4)
    assert ticks[0] <= low <= high <= ticks[-1] and 2 <= len({f"{tick:.6g}" for tick in ticks}) == len(ticks) <= 8
