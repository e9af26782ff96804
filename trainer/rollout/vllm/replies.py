"""Divides a turn of the policy into the reasoning, the content and the tool calls that an agent is given."""

import functools
from collections.abc import Collection
from typing import Any

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data import seams
from trainer.environments.chat import RefusalError
from trainer.environments.protocol import ToolCall
from trainer.prompts.chat import Chat
from trainer.prompts.seams import control_tokens
from trainer.rewards import reasoning
from trainer.rollout.multi_turn.agent_rules import Parts
from trainer.rollout.vllm.tool_calls import ToolCallParser, open_reasoning

END_OF_CHANNEL = "<|end|>"  # in gpt-oss's format, the header of the next message follows it


class ReplyReader:
    """Implements `Replies`. An agent need not use tools, so their parser is made only when it first offers some."""

    def __init__(self, config: Config, chat: Chat, tokenizer: Any, stop_tokens: Collection[int]) -> None:
        self._config, self._chat, self._tokenizer, self._stop_tokens = config, chat, tokenizer, stop_tokens
        self._control, source = control_tokens(tokenizer), chat.renderer.source or ""
        # Tags that the template does not know are the agent's own idea, and it looks for them in the content.
        self._tags = {tag for pair in reasoning.TAGS.items() if any(each in source for each in pair) for tag in pair}

    def check_tools(self) -> list[str]:
        if isinstance(prepared := self._prepared, UserError):
            raise RefusalError(f"The model cannot be given tools. {prepared}", "tools_not_supported")
        return prepared[1]

    def read(self, context: list[int], tokens: list[int], tools: list[dict[str, Any]] | None) -> Parts:
        said = tokens[:-1] if tokens[-1] in self._stop_tokens else tokens
        text = self._tokenizer.decode(said, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        thought, content = self._divided(open_reasoning(context, self._control, self._tokenizer) + text, text)
        calls: list[ToolCall] = []
        if tools and not isinstance(self._prepared, UserError):
            calls = self._prepared[0].parse(context, tokens, tools)
            if calls and not calls[0].error:  # a malformed call stays in the content, as with vLLM's own server
                content = self._prepared[0].before_calls(content).strip()
        plain = self._chat.renderer.without_specials
        return Parts(plain(thought).strip(), plain(content), calls)

    def _divided(self, opened: str, text: str) -> tuple[str, str]:
        """Return the reasoning and the rest. `opened` is the text with the tag that its prompt has left open."""
        if self._tags.isdisjoint(reasoning.TAG.findall(opened)):
            return "", text
        rest = reasoning.after_reasoning(opened) or ""
        thought = opened[: len(opened) - len(rest)].partition(END_OF_CHANNEL)[0]
        return reasoning.TAG.sub("", thought), rest.lstrip()

    @functools.cached_property
    def _prepared(self) -> tuple[ToolCallParser, list[str]] | UserError:
        try:
            notices = seams.check_template(self._chat.renderer, has_tools=True, takes_text=False)
            return ToolCallParser(self._config, self._chat, self._tokenizer), notices
        except UserError as error:
            return error
