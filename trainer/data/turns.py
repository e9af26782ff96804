"""Finds the text that the assistant writes in a rendered conversation, for any chat template."""

import contextlib
import functools
import re
from os.path import commonprefix

from trainer.data.messages import GIVEN, Message, trained_turns
from trainer.data.rendering import ASK, MARK, REASONING_TAG, REPLY, Renderer, RowError
from trainer.data.rows import Row

Span = tuple[int, int]


class Turns:
    """Learns how a template opens and ends the assistant's turns, by rendering short conversations with it."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer

    @functools.cached_property
    def stop_token(self) -> str | None:
        """The special token that ends an assistant's turn, or None if there is none."""
        with contextlib.suppress(RowError):  # some templates can only render prompts
            return next(iter(self._renderer.specials(self._probe([ASK, REPLY])[-1])), self._openers.get("user"))
        return None

    def conversation(self, row: Row) -> tuple[str, list[Span]]:
        """Return the text of a complete conversation, and its ranges of characters that are trained on.

        Rendering longer and longer prefixes of the conversation would not work, because templates rewrite a turn once
        others follow it. Instead, the messages on both sides of each turn are marked, which leaves the turn itself
        unchanged.
        """
        messages, turns = self._renderer.adapted(row), trained_turns(row.messages)
        text = self._renderer.render(messages, row.tools)
        if not self._renderer.source:
            return text, [(len(messages[0]["content"]) + len(messages[-1].get(GIVEN, "")), len(text))]
        marked = [_marked(m, index - 1 in turns, index + 1 in turns) for index, m in enumerate(messages)]
        pieces = self._renderer.render(marked, row.tools).split(MARK)
        ends_with_turn = turns[-1] == len(marked) - 1
        if "".join(pieces) != text or len(pieces) != 2 * len(turns) + (not ends_with_turn):
            raise _unclear("leaves out, repeats or rewrites a message")
        if ends_with_turn and not self._closers:
            opener = self._openers.get("tool" if "tool_calls" in messages[-1] else "user", self.stop_token or "")
            text, pieces[-1] = text + opener, pieces[-1] + opener
        spans = []
        for number, turn in enumerate(turns):
            offset, piece, message = sum(map(len, pieces[: 2 * number + 1])), pieces[2 * number + 1], marked[turn]
            start = self._start(piece, self._renderer.render(marked[:turn], row.tools, True).rpartition(MARK)[2])
            closers = self._closers or list(self._openers.values())
            if self._closers and message.get("tool_calls"):  # some models end a call with a token of its own
                closers = closers + self._renderer.specials(self._renderer.render(marked[: turn + 1], row.tools))[-1:]
            end = max((piece.rfind(token) + len(token) for token in closers if token in piece[start:]), default=0)
            if not end:
                raise _unclear("ends a turn with no special token, so the model could not learn to stop")
            spans.append((offset + max(start, _end_of_given(message, piece)), offset + end))
        return text, spans

    def _start(self, piece: str, opening: str) -> int:
        """Return where the model's own text starts in `piece`, if a prompt for that turn would end with `opening`."""
        for header in (opening, opening.removesuffix(self._prefill)):
            if piece.startswith(header):
                return len(header)
        # A prompt may open or close the reasoning in another way than this turn does.
        while tag := re.search(rf"(?:{REASONING_TAG})\Z", opening):
            if piece.startswith(opening := opening[: tag.start()]):
                return len(opening)
        raise _unclear("opens a finished turn in another way than one to be generated")

    @functools.cached_property
    def _prefill(self) -> str:
        """The text that follows the assistant's header in a prompt but not in a past turn, such as `<think>`."""
        opening, past = self._probe([ASK], True)[-1], self._probe([ASK, REPLY, ASK, REPLY])[1]
        header = commonprefix([opening, past])  # noqa: RUF071 - these are not paths
        return "" if past.removeprefix(header).strip() else opening.removeprefix(header)

    @functools.cached_property
    def _closers(self) -> list[str]:
        """The tokens that end the last turn and an earlier turn.

        The last special token after an earlier turn is left out, because it opens the user's next turn.
        """
        pieces, specials = self._probe([ASK, REPLY, ASK, REPLY]), self._renderer.specials
        return specials(pieces[-1])[:1] + specials(pieces[2])[:-1][:1]

    @functools.cached_property
    def _openers(self) -> dict[str, str]:
        """By role, the token that opens a message straight after the assistant's, unless it opens that one too.

        A model whose template has no closers, such as GLM, ends its turn with the token of whoever comes next.
        """
        openers = {}
        for role in ("user", "tool", "system"):
            with contextlib.suppress(RowError):
                _, header, between, _ = self._probe([ASK, REPLY, ASK | {"role": role}])
                for token in self._renderer.specials(between)[:1]:
                    if between.lstrip().startswith(token) and token not in header:
                        openers[role] = token
        return openers

    def _probe(self, messages: list[Message], prompt: bool = False) -> list[str]:
        """Return the text that the template itself writes before, between and after `messages`."""
        pieces = self._renderer.render(messages, None, prompt).split(MARK)
        if len(pieces) != len(messages) + 1:
            raise _unclear("does not write each message once")
        return pieces


def surrounded(text: str, before: str, after: str) -> str:
    """Put marks at the start and the end of `text`, inside its white space, which a template may trim."""
    start = len(text) - len(text.lstrip())
    end = max(start, len(text.rstrip()))
    return f"{text[:start]}{before}{text[start:end]}{after}{text[end:]}"


def _marked(message: Message, before: bool, after: bool) -> Message:
    return message | {"content": surrounded(message["content"], MARK * before, MARK * after)}


def _end_of_given(message: Message, piece: str) -> int:
    """Return where the part of a turn that belongs to the prompt ends in `piece`. A template may change its spacing."""
    if not (given := message.get(GIVEN, "")).strip():
        return 0
    following = "".join(message["content"][len(given) :].split()[:1])
    words = r"\s*".join(map(re.escape, given.split()))
    if not (found := re.search(rf"{words}(?=\s*{re.escape(following)})", piece)):
        raise _unclear("rewrites the turn that the completion continues")
    return found.end() + len(commonprefix([given[len(given.rstrip()) :], piece[found.end() :]]))  # noqa: RUF071


def _unclear(problem: str) -> RowError:
    return RowError(f"the chat template {problem}; set data.chat_template to another template")
