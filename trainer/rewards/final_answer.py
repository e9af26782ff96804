"""Finds the final answer in a reply. The time that this takes is linear in the length of the reply."""

import re
from typing import NamedTuple

from trainer.rewards.spelling import DECIMAL_COMMA, NO_UNIT, NUMBER, VALUE, as_latex, unit_symbols, with_decimal_point

MAX_CHARACTERS = 1000  # of one answer, since math-verify's patterns are slow on long texts
MAX_BOXES = 32

DIGIT = re.compile(r"\d")
BOX = re.compile(r"\\(?:boxed|fbox)\b\s*")
# `#### Step 2` and `#### 2. Check` are Markdown headings, not GSM8K's marker.
HEADING = r"[# \t*]{0,20}(?:[a-z]{2,}:?\**\s+\S|\d+[.)][ *]+[a-z])"
MARKED = re.compile(rf"(?:####(?!{HEADING})|\bAnswer\**\s*:|<answer>)[\s*]*+(?=[^#])", re.IGNORECASE)
# Two dollar signs with words between them, or with a digit on the outside, are prices.
IN_DOLLARS = r"(?:\\[a-zA-Z]+|\{[^{}$]*\}|\\\$|(?!(?!and\b)[a-zA-Z]{3,}:? +[\w$])[^$\n])++"
FORMULA = re.compile(
    rf"\$\$.+?\$\$|\\\(.+?\\\)|\\\[.+?\\\]|(?<![\\\d])\$(?:{IN_DOLLARS}| *\n{IN_DOLLARS}\n *)\$(?!\d)", re.DOTALL
)
BARE_FORMULA = rf"(?<![^\s=])(?:[^\s$=]*(?:\\[a-z]|√|sqrt\(|\d\^|\d[eE][+-]?\d)[^\s$=]*(?<![.,])|{VALUE}(?<=\}}))"
# A number in running text, but no exponent, no subscript, no coefficient of a formula, and not the 2 of `H2O`.
LONE_NUMBER = (
    r"(?:(?<![a-zA-Z\d)])[-\u2212])?(?<![\d_^])(?<!\^\{)(?!(?<=\.)\.|(?<=[a-zA-Z])\d+[a-zA-Z])"
    rf"(?>(?<!\d,){DECIMAL_COMMA}(?!,?\d)|(?:\d+ (?=\d+/\d))?{VALUE})(?![\\^√][^%\s])"
)
PIECE = re.compile(rf"(?P<formula>{FORMULA.pattern})|(?P<value>{LONE_NUMBER})|{BARE_FORMULA}", re.DOTALL)
# What surrounds the result of a formula: delimiters, spacing, a font, a unit or a degree sign.
DECORATION = re.compile(r"\\[][()$ ]|\$|\\(?:text|math|mbox|end)\w*(?:\{[^{}\d]*\}(?:\^\d)?)?|\^\{?\\circ")
QUANTITY = re.compile(rf"\$?(-?{NUMBER}(?:/\d+)?)[.,]?\s+(?!\(?{NO_UNIT})\(?[a-zA-Z]{{2}}")
WORD = re.compile(rf"(?:^|\s)\(?(?!{NO_UNIT})[a-zA-Z]{{2,}}[.,:;!)]?(?:\s|$)")

# What may stand between the boxes of one answer: no words, or a short clause that neither corrects nor concludes.
LAYOUT = re.compile(r"\\(?:q?quad|text\w*|(?:begin|end)\{\w+\*?\})|\b(?:and|or)\b|\b[a-zA-Z][\w{}()]*\s*&?=")
SEPARATOR = re.compile(r"\b(?:and|or)\b|[,;]")
CORRECTION = re.compile(
    r"[.!?]\s|\b(?:no|not|wait|wrong|sorry|oops|actually|rather|instead|mean[st]?|mistake|(?:in)?correct\w*|should)\b",
    re.IGNORECASE,
)
CONCLUSION = re.compile(
    r"\b(?:but|then|so|thus|hence|therefore|final\w*|answer|which|giv\w+|implies|Rightarrow)\b", re.IGNORECASE
)
# These add a box to the one before, whatever else the clause says.
ADDITION = re.compile(r"\b(?:or|also|as well|(?:an)?other|while|whereas|maybe|perhaps)\b|\band\W*$", re.IGNORECASE)
# A line break between two values, as opposed to one after a comma or next to an operator.
NEXT_VALUE = re.compile(r"(?<=[\w)}$%])\n(?=[\w(\\$-])")


class Answer(NamedTuple):
    """A final answer: one or more formulas, or else prose in which math-verify is to find it."""

    formulas: tuple[str, ...] = ()
    prose: str = ""


def marked(reply: str) -> Answer | None:
    r"""Return what the last `\boxed{}`, `Answer:`, `####` or `<answer>` gives, or None if there is no such marker."""
    box, mark = _last(BOX, reply), _last(MARKED, reply)
    if mark and (not box or mark.start() > box.start()):
        block = reply[mark.end() :].partition("</answer>")[0]
        lines = [line for each in block.replace("**", "").splitlines() if (line := each.strip())]
        if mark[0].startswith("<") and len(lines) > 1 and (not box or PIECE.search(block[-MAX_CHARACTERS:])):
            return _in_tags(lines)
        rest = block[:MAX_CHARACTERS]
        line = rest.partition("\n")[0]
        # `That is my answer: I am sure` does not replace a box.
        if not box or PIECE.search(line) or len(line.split()) == 1:
            return _after_marker(line.replace("**", "").strip(), rest)
    return box and (boxed(reply) or Answer(prose=reply[box.start() : box.start() + MAX_CHARACTERS]))


def boxed(reply: str) -> Answer | None:
    """Return the last box and those adjacent to it, or None if there is none or its braces do not close."""
    contents: list[str] = []
    following = len(reply)
    for box in reversed(list(BOX.finditer(reply))[-MAX_BOXES:]):
        content = _braced(reply[box.end() : min(following, box.end() + MAX_CHARACTERS)])
        if content is None or (contents and not _adjacent(reply[box.end() + len(content) + 2 : following])):
            break
        contents.insert(0, content)
        following = box.start()
    return Answer(tuple(contents)) if contents else None


def last_number(reply: str) -> Answer:
    """Return the last number of `reply`. If that is within a formula, return the formula's result if it states one."""
    end = digit.end() if (digit := _last(DIGIT, reply)) else 0
    nearby = reply[max(end - MAX_CHARACTERS, 0) : end + MAX_CHARACTERS]
    pieces = [piece for piece in PIECE.finditer(nearby) if DIGIT.search(piece[0])]
    if not pieces:
        return Answer()
    if value := pieces[-1]["value"]:
        return Answer((with_decimal_point(value),))
    result = DECORATION.sub("", re.split(r"=|\\approx", pieces[-1][0])[-1])
    # math-verify would evaluate `3 + 4`, and so reward repeating the question.
    stated = re.fullmatch(rf"[\s{{]*(-?{VALUE})[\s\\.,;%}}]*", result)
    return Answer((stated[1],) if stated else ())


def is_prose(text: str) -> bool:
    """Return whether `text` is no formula itself, because it holds one or is a sentence with a number."""
    text = text[-MAX_CHARACTERS:]
    sentence = re.search(r"^\D.*[.!]$|\. \D|(?i:answer is)", text, re.MULTILINE) and _has_words(text)
    return bool(FORMULA.search(text) or (sentence and DIGIT.search(text)))


def in_prose(text: str) -> Answer:
    """Return the end of `text` for math-verify to search, with dollar signs around formulas that lack them."""
    return Answer(prose=PIECE.sub(_delimited, text[-MAX_CHARACTERS:]))


def _delimited(piece: re.Match[str]) -> str:
    if piece["formula"] and "\n" in piece[0] and not piece[0].startswith(("$$", r"\[")):
        return ""  # math-verify reads no inline formula that spans lines, and would take digits from within it
    if piece["formula"]:
        return as_latex(piece[0])
    return f"${as_latex(piece[0])}$" if re.fullmatch(BARE_FORMULA, piece[0]) else piece[0]


def _has_words(text: str) -> bool:
    return " " in text and bool(WORD.search(re.sub(r"\{[^{}]*\}", "", text)))


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return max(pattern.finditer(text), key=re.Match.start, default=None)


def _braced(text: str) -> str | None:
    """Return what is within the braces that `text` begins with."""
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", text) if text.startswith("{") else ():
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[1 : brace.start()]
    return None


def _adjacent(gap: str) -> bool:
    if len(gap) >= 70:  # as in math-verify
        return False
    wordless = not re.search(r"[^\W\d_]|=|->", LAYOUT.sub("", gap))
    joins = ADDITION.search(gap) or (SEPARATOR.search(gap) and not CONCLUSION.search(gap))
    return wordless or bool(joins and not CORRECTION.search(gap))


def _in_tags(lines: list[str]) -> Answer:
    """Return the answer that several lines between `<answer>` and `</answer>` give together."""
    text = "\n".join(lines)
    end = text[-MAX_CHARACTERS:]
    if re.search(r"\$\$|\\\[", end) or (_has_words(end.replace("\n", " ")) and PIECE.search(end)):
        return in_prose(text)
    if r"\begin" not in text and PIECE.search(end):
        text = NEXT_VALUE.sub(", ", text)
    line = text.replace("\n", " ")
    return in_prose(line) if FORMULA.search(line[-MAX_CHARACTERS:]) else Answer((line,))


def _after_marker(line: str, rest: str) -> Answer:
    if quantity := QUANTITY.match(line):  # `18 eggs in 2 days`
        unit = unit_symbols(line) if len(line.split()) == 2 else ""
        return Answer((f"{quantity[1]} {unit}" if unit and "/" not in quantity[1] else quantity[1],))
    if line in ("$$", r"\["):
        return in_prose(rest)
    if FORMULA.search(line) or _has_words(line):
        for text in (line, rest):
            if PIECE.search(text):
                return in_prose(text)
    return Answer((line,))
