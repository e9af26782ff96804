"""Plays an episode with scripted turns, in the job's workers and by the job's rules, but without an engine."""

import contextlib
import functools
import importlib
from collections.abc import Sequence
from typing import Any

from trainer.batch.samples import Sample
from trainer.core.errors import UserError
from trainer.environments import specs
from trainer.environments.pool import EnvironmentPool
from trainer.preview import script
from trainer.preview.scoring import Scorer, described
from trainer.prompts.seams import Seams
from trainer.prompts.splits import SourcePrompts
from trainer.prompts.stream import Prompt
from trainer.rewards.text import REASONING, RewardText
from trainer.rollout.engine import Completion, Request, Sampling
from trainer.rollout.episode import Episode, Transcript
from trainer.rollout.multi_turn.course import Course
from trainer.rollout.multi_turn.rules import Rules
from trainer.rollout.player import decode_reply


class ScriptedPlayer:
    """Gives `answers` as the policy's turns, and repeats the last. Without any, it makes some up."""

    def __init__(
        self,
        source: SourcePrompts,
        environments: EnvironmentPool,
        tokenizer: Any,
        positions: int,
        answers: Sequence[str],
    ) -> None:
        config = source.view
        self._config, self._tokenizer, self._answers = config, tokenizer, answers
        self._text, self._description = RewardText(config, tokenizer), environments.description
        chat, has_tools = source.chat, bool(self._description.tools)
        seams = Seams(chat, tokenizer, config.rollout.max_observation_tokens)
        self.notices = seams.check(has_tools, self._description.takes_text)
        self._call = None if answers else script.first_call(self._description, chat.renderer)
        if has_tools and not (answers or self._call):
            why = "the chat template writes no calls" if self._description.replay else "of `replay = False`"
            self.notices.append(f"no tool is called, because {why}; to call one, write the call as --answer")
        self._turn_end = chat.stop_tokens or [tokenizer.eos_token_id]
        self._call_end = ((has_tools or config.agent) and seams.stop_tokens) or self._turn_end
        self._stop_tokens = {*self._turn_end, *self._call_end, tokenizer.eos_token_id}
        decode, longest = (
            functools.partial(decode_reply, self._text.decode, self._stop_tokens),
            config.longest(positions),
        )
        self._rules: Course
        if config.agent:
            agents = _from_vllm("agents", "to serve an agent")
            self._rules = agents.rules(source, environments, tokenizer, self._stop_tokens, decode, longest)
        else:
            parser = has_tools and _from_vllm("tool_calls", "to parse tool calls").ToolCallParser(
                config, chat, tokenizer
            )
            parse, encode = parser.parse if parser else None, source.stream.with_messages
            self._rules = Rules(config, environments, seams, parse, encode, decode, longest)

    def play(self, split: str, prompt: Prompt) -> Episode:
        """Return the finished episode. Raises UserError if the environment fails."""
        config, transcript = self._config, Transcript()
        sample = Sample(0, prompt.tokens, [], row=prompt.index, group=prompt.index, images=prompt.images)
        episode = Episode(config.seed, (split, 0), prompt, sample, transcript)
        steps = self._rules.steps(episode, Sampling(1.0, config.new_tokens(split), stop=tuple(config.rollout.stop)))
        with contextlib.suppress(StopIteration):
            awaited = next(steps)
            while True:
                if isinstance(awaited, Request):
                    awaited = steps.send(self._complete(awaited, prompt, len(transcript.turns)))
                elif error := awaited.exception():
                    awaited = steps.throw(error)
                else:
                    awaited = steps.send(awaited.result())
        if transcript.fault:
            setting = specs.setting(config)
            when = f" at turn {len(transcript.turns)}" * bool(transcript.turns)
            raise UserError(
                f"{setting}: the episode of row {prompt.index + 1} failed{when}: {transcript.fault}; fix it"
            )
        return episode

    def show_rewards(self, episode: Episode, scorer: Scorer | None) -> None:
        """Print each step's reward, the end reason and the total."""
        transcript = episode.transcript
        assert transcript
        for number, turn in enumerate(transcript.turns, 1):
            facts = ["cut off by a limit on tokens"] * turn.cut_off
            facts += ["a malformed call" if call.error else f"calls {call.name}" for call in turn.calls]
            reward = turn.result.reward if turn.result else 0.0
            facts.append(f"branch {turn.exchange.branch + 1}" if turn.exchange else f"reward {reward}")
            if turn.result and turn.result.tool_rewards:
                facts.append(f"tool_rewards {turn.result.tool_rewards}")
            print(f"--- turn {number}: {', '.join(facts)}")
        print(f"--- end: {transcript.end}", flush=True)
        total = transcript.score.reward
        if self._config.agent or transcript.final_score.reward or transcript.final_score.details:
            print(f"--- {'the agent' if self._config.agent else 'get_reward'}: {described(transcript.final_score)}")
        if scorer:
            total += scorer.show_call(self._rules.reward_call(episode)).reward
        print(f"--- total reward: {total}", flush=True)

    def _complete(self, request: Request, prompt: Prompt, turn: int) -> Completion:
        """Return what the engine would if the policy wrote this turn of the script."""
        calls = [self._call] if self._call else []
        turns = self._answers or [*calls, *script.replies(self._description, prompt.row)]
        text, end = turns[min(turn, len(turns) - 1)], self._turn_end
        if turn < len(calls):  # the generation prompt may already have begun the turn, as with `<think>`
            context, end = self._tokenizer.decode(request.prompt), self._call_end
            text = text[max(size for size in range(len(text)) if context.endswith(text[:size])) :]
        elif not self._answers:
            text = REASONING.get(self._text.opening(request.prompt, prompt.row.messages), "") + text
        stops = [text.index(stop) + len(stop) for stop in request.sampling.stop if stop in text]
        tokens = list(self._tokenizer.encode(text[: min(stops, default=None)], add_special_tokens=False))
        if not (stops or self._stop_tokens.intersection(tokens[-1:])):
            tokens += end
        kept = tokens[: request.sampling.max_new_tokens]
        return Completion(request.id, kept, [0.0] * len(kept), len(kept) < len(tokens))


def _from_vllm(module: str, purpose: str) -> Any:
    try:
        from trainer.devices import noise  # which imports torch

        noise.install()
        return importlib.import_module(f"trainer.rollout.vllm.{module}")
    except ImportError as error:
        raise UserError(
            f"preview needs vLLM {purpose}, but it does not import here ({error}); install slurm-rl[train] "
            "on this node, or run preview on one that has it"
        ) from None
