"""Rewrites plain-text spellings of a value, which math-verify would misread, as LaTeX."""

import re
from collections.abc import Callable

GROUPED = r"[1-9]\d{0,2}(?:(?:[, \xa0\u2009\u202f]|\\[, ]|\{,\}|,\\!)\d{3})+(?!\d)"
NUMBER = rf"(?:(?:{GROUPED}|\d+)(?:\.\d+)?|\.\d+)(?:[eE][+-]?\d+)?"
# A number, a fraction, or a number times a power of ten.
VALUE = rf"(?:\\[dt]?frac\{{\d+\}}\{{\d+\}}|{NUMBER}(?:/\d+| ?\\(?:times|cdot) ?10\^(?:\{{[+-]?\d+\}}|\d))?)"
DECIMAL_COMMA = rf"(?!{GROUPED})(?:\d{{1,3}}(?:\.\d{{3}})+|\d+),\d+(?:[eE][+-]?\d+)?"
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
NO_UNIT = rf"(?:sqrt|pi|sin|cos|tan|log|ln|and|or|to|times|plus|minus|over|squared|cubed|{'|'.join(SCALES)})\b"
SYMBOL = r"(?:[kcmnµμMG]?(?:[mgsLlNJWVAKCFΩh]|Hz|Pa|eV)|ft|in)\b"
ABBREVIATION = r"(?:oz|lb|yd|mi|hr|qt|sq|mph|kph|rpm|kWh|per|of)s?\b"
# Letters without a vowel, such as `mgh`, are a product and not a word.
UNIT_WORD = rf"(?:(?!{NO_UNIT}|(?:[a-dxyz]+|[b-df-hj-np-tv-z]+)\b)[^\W\d_]{{3,}}\b|{ABBREVIATION})"
UNIT = rf"(?:{UNIT_WORD}|{SYMBOL})"
POWER = r"(?:\^\{?-?\d\}?)?"
WITH_UNIT = re.compile(rf"(.*?[\d}}])((?: |(?=[kcm][mgL]\b))(?:{UNIT}{POWER}[ /*·]?)++| ?[(\[]{UNIT}[^()+=-]*[)\]])")
SYMBOLS = re.compile(rf"(?:{SYMBOL}{POWER}[ /*·]?)++")
ENDS_IN_FORMULA = re.compile(r"(?:\}|/\d+)$")
ENDS_IN_POWER_OF_TEN = re.compile(r"10\^\{[+-]?\d+\}$")
FONT = re.compile(r"(?:\\[ ,;]|[~ ])*+\\(?:text|mathrm)\{[ ~]*([^{}]*)\}")
SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r" ?(?:°|\^\\circ|\^\{\\circ\})(?:\\,| )?(?:([CF])|\\(?:text|mathrm)\{ ?([CF])\})\.?$", r" \1\2"),
    (r"^(?:[=≈~]|\\approx|Rs\.)|[€£¥₹]|^\$(?=[^$]*$)|°|(?<!\.)\.$", ""),
    (rf"(?<![\w.^]){GROUPED}", lambda number: re.sub(r"\\?\s|\\,", "", number[0])),
    (r"(?<=\d)\{,\}(?=\d\d?\b)", "."),
    (r"(?<![\w.])(\d*\.?\d+)[eE]([+-]?\d+)", r"\1\\times10^{\2}"),
    (rf"(?<=\d) ({'|'.join(SCALES)})\b", lambda word: rf"\times10^{{{SCALES[word[1]]}}}"),
    (r"[⁻⁰¹²³⁴-⁹]+", lambda power: f"^{{{power[0].translate(SUPERSCRIPTS)}}}"),
    (r"\^(-\d+)|(?<=\b10)\^(\d\d+)", r"^{\1\2}"),
    ("≈", r"\\approx "),
    (r"(?<=\d) ?x ?(?=10\^)", r"\\times"),
    (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
    (r"(?:√|\\?sqrt)\(([^()]*)\)|√(\w+)", r"\\sqrt{\1\2}"),
    (r"(?<![\\a-zA-Z])pi\b", r"\\pi"),
]


def with_decimal_point(text: str) -> str:
    """Return a quantity such as `1.234,5 kg` as `1234.5 kg`, and any other text as it is."""
    if re.fullmatch(rf"-?{DECIMAL_COMMA}(?:%|\s[^\d,.]*)?", text):
        return text.replace(".", "").replace(",", ".")
    return text


def as_latex(text: str) -> str:
    """Return a formula with its plain-text spellings rewritten."""
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text.strip())
    return text


def readings(text: str) -> list[str]:
    """Return the LaTeX that `text` may stand for. There are two readings where its spelling is ambiguous."""
    latex = as_latex(text)
    if quantity := WITH_UNIT.fullmatch(latex):
        value, unit = quantity.groups()
        formula = ENDS_IN_FORMULA.search(value) and not ENDS_IN_POWER_OF_TEN.search(value)
        if not (formula and SYMBOLS.fullmatch(unit.strip())):  # the `mg` of `\frac{1}{2} mg` is a product
            return [value, latex]  # the `m` of `2 m^2` may also be a variable
    return [latex, text] if re.fullmatch(r"-?\d+e[+-][1-9]", text) else [latex]  # `2e-1` may hold Euler's number


def unit_symbols(text: str) -> str:
    """Return the symbols that follow the value in `text`, such as `m/s^2`, or nothing if it has none or has words."""
    quantity = WITH_UNIT.fullmatch(FONT.sub(r" \1", as_latex(text)))
    unit = quantity[2].strip(" ()[]") if quantity else ""
    return unit.replace("μ", "u").replace("µ", "u") if SYMBOLS.fullmatch(unit) else ""
