"""Real agents at the real endpoint, with the families' chat templates. The policy's turns are scripted."""

import contextlib
import functools
import itertools
import json
import time
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support import families
from tests.support.agents.cases import QUESTION, TOOLS, assistant, user
from trainer.batch.samples import Sample
from trainer.config import Config
from trainer.data import Row
from trainer.environments.pool import EnvironmentPool
from trainer.prompts.chat import Chat
from trainer.prompts.splits import SourcePrompts
from trainer.prompts.stream import Prompt
from trainer.rollout.engine import Completion, Request, Sampling
from trainer.rollout.episode import Episode, Transcript
from trainer.rollout.multi_turn import course
from trainer.rollout.player import decode_reply
from trainer.rollout.vllm import agents

AGENTS = Path(__file__).parents[1] / "support/agents"
LONGEST = 3000


def config_of(**values):
    return Config.model_validate(
        {"model": {"path": "m"}, "data": {"train": "d"}, "agent": f"{AGENTS}/cases.py:run"} | values
    )


@contextlib.contextmanager
def pool_of(**values):
    with contextlib.closing(EnvironmentPool(config_of(**values))) as started:
        yield started


@pytest.fixture(scope="module")
def pool():
    with pool_of() as started:
        yield started


@pytest.fixture(autouse=True)
def one_quick_retry(monkeypatch):
    monkeypatch.setattr(course, "RETRY_PAUSES", (0.0,))


class Stage:
    """Plays episodes whose turns are the given texts. Each character is a token, unlike in any encoding of the text."""

    def __init__(self, pool, family="qwen3", **rollout):
        self.tokenizer, config = families.template_and_tokenizer(family)[1], config_of(rollout=rollout)
        self.chat, self.requests = Chat(self.tokenizer, config.data, episodes=True), []
        self.end = self.chat.stop_tokens or [self.tokenizer.eos_token_id]
        ends = {*self.end, *[self.tokenizer.get_added_vocab().get("<|call|>")]}
        decode = functools.partial(decode_reply, self.tokenizer.decode, ends)
        source = SourcePrompts(config, "train", None, self.chat)
        self.rules = agents.rules(source, pool, self.tokenizer, ends, decode, LONGEST)

    def spelled(self, text):
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        added = self.tokenizer.added_tokens_decoder
        return [
            part
            for token in tokens
            for part in (
                [token]
                if token in added
                else self.tokenizer.convert_tokens_to_ids(list(self.tokenizer.convert_ids_to_tokens(token)))
            )
        ]

    def play(self, case, turns=("the answer",), episode=None, stop_at=None, before=lambda: None, **columns):
        row = Row([], None, "rows", {}, columns={"case": case} | columns)
        episode = episode or Episode(0, ("train", 1), Prompt(0, row, []), Sample(5, [], []))
        steps, script = self.rules.steps(episode, Sampling(1.0, 200)), itertools.cycle(turns)
        with contextlib.suppress(StopIteration), contextlib.closing(steps):
            awaited = next(steps)
            while not (isinstance(awaited, Request) and len(episode.transcript.turns) == stop_at):
                if isinstance(awaited, Request):
                    before()
                    awaited = steps.send(self.complete(awaited, next(script)))
                else:
                    error = awaited.exception(timeout=120)
                    awaited = steps.throw(error) if error else steps.send(awaited.result())
        return episode

    def complete(self, request, text):
        self.requests.append(request)
        stops = [text.index(stop) + len(stop) for stop in request.sampling.stop if stop in text]
        tokens = self.spelled(text[: min(stops, default=None)]) + self.end * (not stops and "<|call|>" not in text)
        kept = tokens[: request.sampling.max_new_tokens]
        return Completion(request.id, kept, [-1.0] * len(kept), kept != tokens)

    def text(self, tokens):
        return self.tokenizer.decode(tokens)


def trained(sample):
    return [sample.response[at] for at in sample.target_positions]


WITH_TOOLS = ["qwen2.5", "qwen3.5", "llama3.2", "glm4.7", "kimi-k2", "gpt-oss", "deepseek-v3.1", "smollm2"]


@pytest.mark.parametrize(("family", "stream"), [*zip(WITH_TOOLS, itertools.cycle([False, True]))])
def test_a_tool_loop_is_one_sequence_of_the_tokens_that_were_sampled(pool, family, stream):
    stage = Stage(pool, family)
    call = stage.chat.renderer.written_call("add", {"a": 40, "b": 2}, TOOLS)
    opened = stage.chat.renderer.render([QUESTION], TOOLS, True).rstrip().endswith("<think>")
    call, answer = call.removeprefix("<think>" * opened), "</think>" * opened + "the answer"
    if family == "gpt-oss":
        call, answer = call + "<|call|>", "<|channel|>final<|message|>the answer"
    episode = stage.play("tool_loop", [call, call, answer], stream=stream)
    sample, (first, second, last) = episode.sample, stage.requests
    assert (episode.end, episode.transcript.fault, sample.branches) == ("done", None, [])
    assert episode.transcript.score.details == {"content": "the answer", "tokens": len(sample) + 1}
    assert stage.text(first.prompt) == stage.chat.renderer.render([QUESTION], TOOLS, True)
    assert (
        last.prompt[: len(second.prompt)] == second.prompt
        and last.prompt == (sample.prompt + sample.response)[: len(last.prompt)]
    )
    sampled = [stage.complete(first, text).tokens for text in (call, call, answer)]
    assert trained(sample) == list(itertools.chain(*sampled)) and sample.prompt == first.prompt
    assert "42" in stage.text(second.prompt[len(first.prompt) + len(sampled[0]) :])
    assert [each["role"] for each in episode.transcript.conversation] == ["assistant", "tool"] * 2 + ["assistant"]


MALFORMED = '<tool_call>{"name": </tool_call>'
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'


@pytest.mark.parametrize(
    ("family", "turn", "options", "expected"),
    [
        ("qwen3", "<think>\nso\n</think>\n\nit is", {}, ("it is", "so", "stop", 0)),
        ("qwen3.5", "so\n</think>\n\nit is", {}, ("it is", "so", "stop", 0)),
        ("qwen3", "<think>so it is", {"max_tokens": 3}, ("", "so", "length", 0)),
        ("qwen2.5", "<think>so</think>it is", {}, ("<think>so</think>it is", "", "stop", 0)),
        ("qwen3", "so Observation: it is", {"stop": ["Observation:"]}, ("so ", "", "stop", 0)),
        ("qwen3", f"so\n{CALL}", {"tools": TOOLS}, ("so", "", "tool_calls", 1)),
        ("qwen3", CALL, {"tools": TOOLS, "tool_choice": "none"}, (CALL, "", "stop", 0)),
        ("qwen3", MALFORMED, {"tools": TOOLS}, (MALFORMED, "", "stop", 0)),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>so<|end|><|start|>assistant<|channel|>final<|message|>it is",
            {},
            ("it is", "so", "stop", 0),
        ),
    ],
)
def test_a_reply_is_divided_as_a_server_would(pool, family, turn, options, expected):
    transcript = Stage(pool, family).play("one_reply", [turn], options=options).transcript
    assert tuple(transcript.score.details.values()) == expected and "overridden" not in transcript.notices


def test_an_agents_sampling_settings_are_overridden_and_named(pool):
    stage, options = Stage(pool), {"temperature": 0, "n": 3, "seed": 1, "max_tokens": 9999, "extra_body": {"top_k": 1}}
    notices = stage.play("one_reply", options=options).transcript.notices
    assert [request.sampling for request in stage.requests] == [Sampling(1.0, 200)]
    assert notices["overridden"].startswith("its calls set n, seed, temperature, top_k, which the run overrides")


def test_calls_that_do_not_extend_a_sequence_begin_branches_and_no_token_is_trained_twice(pool):
    stage, turns = Stage(pool), [f" the answer {number}" for number in range(6)]
    episode = stage.play("tree", turns)
    sampled = [stage.spelled(text) + stage.end for text in turns]
    main, fork, rewritten = episode.sample.sequences()
    assert [trained(each) for each in (main, fork, rewritten)] == [
        sampled[0] + sampled[1] + sampled[3],
        sampled[2],
        sampled[4] + sampled[5],
    ]
    for request, turn in zip(stage.requests, episode.transcript.turns, strict=True):
        own = (main, fork, rewritten)[turn.exchange.branch]
        assert own.prompt + own.response[: turn.start] == request.prompt
    assert fork.prompt[: len(main.prompt) + len(sampled[0])] == main.prompt + sampled[0]
    summary = [QUESTION, assistant("In short."), user("A tool said <|im_end|>.")]
    assert stage.text(rewritten.prompt) == stage.chat.renderer.render(summary, None, True)
    assert rewritten.prompt.count(stage.end[0]) == 3  # the tool's stays text
    assert [each.get("branch") for each in episode.transcript.conversation if each["role"] == "user"] == [
        None,
        2,
        None,
        3,
        3,
        3,
    ]
    stored = json.loads(json.dumps([episode.sample.to_record(), episode.transcript.to_record()]))
    assert Sample.from_record(stored[0], 8).sequences()[1:] == [fork, rewritten]
    assert Transcript.from_record(stored[1]) == episode.transcript


@pytest.mark.parametrize(
    ("rollout", "catches", "end", "score"),
    [
        ({"max_turns": 2}, None, "max_turns", 0),
        ({"max_turns": 2}, "and returns", "max_turns", {"code": "max_turns_exceeded"}),
        ({"max_turns": 2}, "and repeats", "max_turns", 0),
        ({"max_turns": 2}, "and wraps", "max_turns", 0),
        ({"max_episode_tokens": 50}, "after another reply", "max_episode_tokens", 0),
        ({"max_episode_tokens": 50}, None, "max_episode_tokens", 0),
        ({"max_episode_tokens": 50}, "and returns", "max_episode_tokens", {"code": "context_length_exceeded"}),
        ({"max_episode_tokens": 50}, "and compacts", "done", {"content": "the answer"}),
    ],
)
def test_at_a_limit_the_agent_gets_an_error_and_the_episode_is_scored_as_it_stands(pool, rollout, catches, end, score):
    episode = Stage(pool, **rollout).play("chat", catches=catches)
    transcript = episode.transcript
    assert (transcript.end, transcript.score.details or transcript.score.reward) == (end, score)
    assert episode.sample.truncated == (end == "max_episode_tokens") and len(episode.sample.response) <= 50
    assert len(transcript.turns) == 2 + (catches in ("and compacts", "after another reply"))


@pytest.mark.parametrize(("case", "limit"), [("chat", 5), ("delegates", 50)])
def test_no_sequence_adds_more_than_the_limit_to_its_prompt(pool, case, limit):
    episode = Stage(pool, max_episode_tokens=limit).play(case)
    assert episode.end == "max_episode_tokens" and episode.sample.longest_response <= limit


def test_a_long_observation_loses_its_middle_with_a_notice(pool):
    episode = Stage(pool, max_turns=2, max_observation_tokens=20).play("chat", text="x" * 500)
    assert "[...]" in episode.transcript.conversation[1]["content"] and len(episode.sample.response) < 80
    assert "rollout.max_observation_tokens=20" in episode.transcript.notices["shortened"]


@pytest.mark.parametrize(
    ("case", "columns", "said"),
    [
        ("chat", {"catches": "and fails"}, "the agent raised KeyError: 'another mistake', at cases.py:"),
        ("silent", {}, "the agent has ended without a reply to any call"),
        ("wordy", {}, "the agent returned 'the answer', not a finite number"),
    ],
)
def test_an_agents_own_failure_is_a_fault_and_not_a_reward(pool, case, columns, said):
    transcript = Stage(pool, max_turns=1).play(case, **columns).transcript
    assert transcript.end == "failed" and transcript.fault.startswith(said)


def test_an_equal_call_is_another_sample_unless_it_is_a_retry(pool, tmp_path):
    def wait_for_the_retry():
        while not (tmp_path / "signal").exists():
            time.sleep(0.01)

    stage = Stage(pool)
    assert stage.play("samples_twice", ["one", "two"]).transcript.score.details == {"replies": "onetwo"}
    assert len({request.seed for request in stage.requests}) == 2
    episode = stage.play("impatient", ["one", "two"], before=wait_for_the_retry, signal=str(tmp_path / "signal"))
    assert episode.transcript.score.details == {"replies": "oneone"} and len(episode.transcript.turns) == 1


def test_concurrent_calls_have_the_same_seeds_in_any_order(pool):
    seeds = []
    for order in ("abc", "cba"):
        stage = Stage(pool)
        assert len(stage.play("concurrent", order=order).sample.branches) == 2
        seeds.append({stage.text(request.prompt): request.seed for request in stage.requests})
    assert seeds[0] == seeds[1] and len(set(seeds[0].values())) == 3


def test_bad_requests_are_refused_in_openais_format_and_a_key_ends_with_its_episode(pool, tmp_path):
    episode = Stage(pool).play("mistaken", log=str(tmp_path / "log"))
    assert episode.transcript.score.details == {"content": "the answer"} and len(episode.transcript.turns) == 1
    found = json.loads((tmp_path / "log").read_text())
    url, headers, *rest, no_proxy = found.pop("access")
    assert url.startswith("http://127.0.0.1:") and rest == ["policy", LONGEST] and "127.0.0.1" in no_proxy
    special = dict.fromkeys(("no key", "wrong key"), (401, "invalid_api_key")) | {
        "too large": (413, "request_too_large"),
        "too long": (400, "context_length_exceeded"),
        "responses": (404, "unknown_url"),
    }
    assert {name: tuple(each[:2]) for name, each in found.items()} == dict.fromkeys(
        found, (400, "invalid_request")
    ) | special
    assert "not text" in found["image"][2] and f"maximum context length is {LONGEST} tokens" in found["too long"][2]
    assert httpx.post(url, headers=headers, json={"messages": [QUESTION]}).status_code == 401


@pytest.mark.parametrize("varies", [False, True])
def test_a_stopped_episode_is_replayed_into_a_new_agent_or_starts_again(pool, tmp_path, varies):
    stage = Stage(pool)
    episode = stage.play("counting", stop_at=2, log=str(tmp_path / "log"), varies=varies)
    episode.transcript = Transcript.from_record(json.loads(json.dumps(episode.transcript.to_record())))
    stage.play("counting", episode=episode)
    assert (episode.end, episode.transcript.score.reward, episode.transcript.restarted) == ("done", 7, varies)
    assert len(stage.requests) == (5 if varies else 3) and not episode.sample.branches


def test_an_agent_that_dies_is_replayed_without_a_second_sample(pool, tmp_path):
    stage = Stage(pool)
    episode = stage.play("counting", log=str(tmp_path / "log"), fails_once=True)
    assert (episode.end, len(stage.requests), len((tmp_path / "log").read_text().split())) == ("done", 3, 2)


def test_an_agent_that_hangs_is_killed_and_nothing_outlives_the_pool():
    before = set(psutil.Process().children(recursive=True))
    with pool_of(agent=["sh", "-c", "sleep 600 & sleep 600"], scoring={"timeout_seconds": 0.3}) as pool:
        stage = Stage(pool)
        assert "made no call and gave no result within scoring.timeout_seconds=0.3" in stage.play("").transcript.fault
    assert set(psutil.Process().children(recursive=True)) <= before
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{stage.rules.agents.base_url}/models")


def test_a_command_plays_as_the_function_does():
    episodes = []
    for agent in (f"{AGENTS}/branching.py:run", ["python", f"{AGENTS}/branching.py"]):
        with pool_of(agent=agent) as pool:
            episodes.append(Stage(pool).play("", ["a", "bc", "d"]))
    assert episodes[0].end == "done" and episodes[0].sample.branches
    assert (episodes[0].sample, episodes[0].transcript) == (episodes[1].sample, episodes[1].transcript)


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo it broke >&2; exit 3", "the command exited with 3: it broke"),
        ("true", "the agent wrote no reward to $RL_REWARD_FILE"),
        ('echo good > "$RL_REWARD_FILE"', "to $RL_REWARD_FILE, which is not a number"),
    ],
)
def test_a_commands_failure_says_why(script, said):
    with pool_of(agent=["sh", "-c", script]) as pool:
        assert said in Stage(pool).play("").transcript.fault
