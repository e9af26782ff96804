"""The gradient of episodes in each family's real chat template, against a masked loss written out in transformers."""

import random
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch

from tests.support import families, gradient_check, reference, tiny
from tests.support.bare import each_case
from trainer.batch.samples import Sample
from trainer.config import Config
from trainer.data import Row
from trainer.environments.protocol import Description, StepResult, ToolCall
from trainer.prompts.chat import Chat
from trainer.prompts.seams import Seams
from trainer.prompts.stream import Prompt
from trainer.rewards import Score
from trainer.rollout.engine import Completion, Sampling
from trainer.rollout.episode import Episode
from trainer.rollout.multi_turn.rules import Rules

TEMPLATES = {
    "qwen3": "qwen3",
    "llama": "llama3.2",
    "qwen2": "qwen2.5",
    "qwen3_moe": "qwen3-moe",
    "gemma3": "gemma3",
    "gpt_oss": "gpt-oss",
    "deepseek_v3": "deepseek-v3",
}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": {"properties": {}}}}]
ADVANTAGES = [1.5, -0.7, 0.4]


def done(value):
    future = Future()
    future.set_result(value)
    return future


def play(tokenizer, id):
    """Return a sample with two calls and a reply to a game, and the positions in it of the tokens that were sampled."""
    values = {"model": {"path": "m"}, "data": {"train": "d"}, "environment": "game.py:Game"}
    config = Config.model_validate(values | {"rollout": {"max_turns": 2 + id}})
    chat = Chat(tokenizer, config.data, episodes=True)
    row = Row([{"role": "user", "content": "What is it?"}], None, "rows", {}, TOOLS)
    prompt, draw = Prompt(0, row, chat.prompt(row)), random.Random(id)

    def step(reply, calls):
        return done(StepResult([{"role": "tool", "name": "add"} | {"content": "42"} if calls else row.messages[0]]))

    def parse(context, reply, tools):
        return [ToolCall("add", {})] * (len(episode.transcript.turns) != 1)

    game = SimpleNamespace(reset=lambda: done(row.messages), step=step, finish=lambda: done(Score(0)), close=int)
    games = SimpleNamespace(open=lambda row, seed: game, description=Description(TOOLS, True))
    rules = Rules(config, games, Seams(chat, tokenizer, 16), parse, None, tokenizer.decode, 4096)
    episode = Episode(0, ("train", 1), prompt, Sample(id, [], [], advantage=ADVANTAGES[id]))
    steps, answer, sampled = rules.steps(episode, Sampling(1.0, 9)), None, {}
    while wanted := next(_sent(steps, answer), None):
        if isinstance(wanted, Future):
            answer = wanted.result()
        else:  # random tokens, which encoding their text again would not give back
            tokens = draw.choices(range(300), k=draw.randrange(1, 8)) + chat.stop_tokens
            sampled |= dict(enumerate(tokens, len(wanted.prompt)))
            answer = Completion(wanted.id, tokens, [0.0] * len(tokens), False)
    return episode.sample, sampled


def _sent(steps, value):
    try:
        yield steps.send(value)
    except StopIteration:
        return


def gradients(bare):
    samples = [play(bare.base.tokenizer, id)[0] for id in range(3)][bare.world.rank :: bare.world.size]
    sums = bare.learner.update(samples, 0.0)
    moments = [(region, view.clone().numpy()) for kind, region, view in bare.policy.state() if kind == "exp_avg"]
    return {"sums": sums, "moments": moments, "shapes": bare.base.architecture.tensors, "peft": {}}


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, {}), *(pytest.param(2, {f"train.{kind}": 2}, marks=pytest.mark.full) for kind in ("tp", "pp", "cp"))],
    ids=["one rank", "tp", "pp", "cp"],
)
def test_only_the_sampled_tokens_are_trained(tmp_path, ranks, layout):
    cases, tokenizers = [], []
    for family, template in list(TEMPLATES.items())[: 1 if layout else None]:
        tokenizers.append(families.template_and_tokenizer(template)[1])
        folder = tiny.make_model(tmp_path / family, family, vocab_size=400, max_position_embeddings=4096)
        tokenizers[-1].save_pretrained(folder)
        settings = {"train.betas": [0, 0.9], "train.max_grad_norm": 0, "algorithm.average": "sequence"}
        cases.append(settings | layout | {"model.path": str(folder)})
    for case, tokenizer, results in zip(cases, tokenizers, each_case(tmp_path, ranks, gradients, cases), strict=True):
        model, loss, entropy, count = reference.load(case["model.path"]), 0, 0, 0
        for id, advantage in enumerate(ADVANTAGES):
            sample, sampled = play(tokenizer, id)
            tokens = sample.prompt + sample.response
            assert all(tokens[at] == token for at, token in sampled.items()) and len(sampled) < len(sample.response)
            every = model(torch.tensor([tokens])).logits[0, [at - 1 for at in sampled]].log_softmax(-1)
            loss -= advantage * every[range(len(sampled)), list(sampled.values())].mean() / len(ADVANTAGES)
            entropy, count = entropy - (every.exp() * every).sum().detach(), count + len(sampled)
        loss.backward()
        found, expected, sums = gradient_check.assembled(results), reference.gradients(model), results[0]["sums"]
        errors = {name: reference.relative_error(found[name], expected[name]) for name in found | expected}
        errors["entropy"] = reference.relative_error(sums["entropy"], entropy)
        assert sums["response_tokens"] == count and max(errors.values()) < 1e-4, (case["model.path"], errors)
