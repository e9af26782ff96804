"""The `math` and `math_format` rewards."""

import random
from decimal import Decimal
from fractions import Fraction

import pytest

from trainer.rewards.maths import math_format_reward, math_reward

GUESS = r"<think>Perhaps \boxed{12}. No, one crate is half full."
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
REASONING = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<reasoning>", "</reasoning>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    (ANALYSIS, FINAL),
]
# A response, the ground truths for which it earns 1, and those for which it earns 0.
RESPONSES = [
    (GUESS + "</think> There are 10.", ["10"], ["12"]),
    (GUESS, [], ["10", "12"]),
    (GUESS + "</think>", [], ["12"]),
    (GUESS + r"</thinking> \boxed{10}", [], ["10"]),
    (r"Perhaps \boxed{12}.</think> There are 10.", ["10"], ["12"]),
    (r"<think>a</think>\boxed{10}<think>Or is it", [], ["10"]),
    (ANALYSIS + r"\boxed{12}<|end|><|start|>assistant<|channel|>commentary<|message|>12", [], ["12"]),
    ("Answer: 5<|im_end|><|reserved_special_token_7|></s>", ["5"], ["7"]),
    # Several boxes
    (r"The roots are \boxed{2} and \boxed{5}.", ["2, 5", "5,2", [2, 5]], ["5", "2", "2, 5, 7"]),
    (r"It is \boxed{2} or maybe \boxed{5}.", [], ["5", "2"]),
    (r"\boxed{2}\boxed{3}\boxed{5}", [r"\{2, 3, 5\}"], ["5", "235"]),
    (r"\boxed{1},\boxed{234}", ["1, 234"], ["1234", "234"]),
    ("\\[x_1 = \\boxed{2}\\]\n\\[x_2 = \\boxed{5}\\]", ["2, 5"], ["5"]),
    (r"The width is $\boxed{2}$ cm and the length is $\boxed{5}$ cm.", ["2, 5"], ["5"]),
    (r"\boxed{2}, no, \boxed{5}", ["5"], ["2", "2, 5"]),
    (r"\boxed{2}. Let me check, it is \boxed{5}", ["5"], ["2", "2, 5"]),
    (r"\boxed{2}, or rather \boxed{5} and \boxed{7}", ["5, 7"], ["7", "2, 5, 7"]),
    (r"\boxed{2} is one root, but there is also \boxed{5}", ["2, 5"], ["5"]),
    (r"\boxed{2}, which is even, and \boxed{5}", ["2, 5"], ["5"]),
    (r"\boxed{2} as well as \boxed{5}", ["2, 5"], ["5"]),
    (r"\boxed{2} is the first root while the second is \boxed{5}", ["2, 5"], ["5"]),
    (r"\boxed{2}, or the answer could be \boxed{5}", [], ["2", "5"]),
    (r"\boxed{2}, which gives \boxed{5}", ["5"], ["2, 5"]),
    (r"\boxed{2} + 3 = \boxed{5}", ["5"], ["2, 5"]),
    (r"\boxed{\frac{1}{2}} or \boxed{0.5}", ["0.5"], ["2"]),
    (r"\boxed{2, 5}", [[2, 5]], ["2.5", "5", [5, 7]]),
    # Answer tags, and digits within formulas
    (r"<answer>3\sqrt{2}</answer>", [r"\sqrt{18}"], ["2", "3"]),
    ("<answer>\n\\frac{3}{4}\n</answer> That took 2 steps.", ["0.75"], ["4", "2"]),
    (r"<answer>It is 3\sqrt{2} long.</answer>", [r"\sqrt{18}"], ["2", "3"]),
    ("<answer>4</answer> No. <answer>18 eggs", ["18"], ["4"]),
    ("<answer>New York</answer>", ["new york"], ["Newark"]),
    (r"It is 3\sqrt{2}.", [r"\sqrt{18}"], ["2", "3"]),
    (r"It is $2\sqrt{3}$.", [r"\sqrt{12}"], ["2", "3"]),
    (r"So \(x = 3 + 4 = 7 \text{ cm}^2\).", ["7"], ["4", "2"]),
    ("\\[\n\\begin{aligned} \\text{Total} &= 3 + 4 \\\\ &= \\mathbf{7} \\end{aligned}\n\\]", ["7"], ["4"]),
    ("The list is 1,2,3", ["3"], ["2.3"]),
    ("The area is 5 cm^2, see H2O.", ["5"], ["2"]),
    ("Pens cost $5 and ink costs $7, in all 12$.", ["12"], ["5", "7"]),
    ("答案是42。", ["42"], ["2"]),
    ("It is 42." + " And so on." * 200, ["42"], ["2"]),
    ("<answer>\nWe add 3 and 4.\nThe total is 7.\n</answer> That took 2 steps.", ["7"], ["3", "4", "2"]),
    ("<answer>\n18 eggs were laid.\n" + "Some broke.\n" * 100 + "So 7 are left.</answer>", ["7"], ["18"]),
    ("<answer>\n2\n5\n</answer>", ["2, 5"], ["2", "5"]),
    ("<answer>\n$x = 2$\n$x = 5$\n</answer>", ["2, 5"], ["2", "5"]),
    ("<answer>x = 3 + 5\n= 8</answer>", ["8"], ["3"]),
    ("<answer>\n\\[\n\\frac{3}{4}\n\\]\n</answer>", ["0.75"], ["4"]),
    ("<answer>\\begin{pmatrix}\n1 \\\\\n2\n\\end{pmatrix}</answer>", [r"\begin{pmatrix}1\\2\end{pmatrix}"], ["1"]),
    ("Answer: 7\nThat took 2 steps.", ["7"], ["2"]),
    # Units and variables
    (r"\boxed{\frac{1}{2}}", [r"\frac{1}{2} cups", r"\frac{1}{2} kg"], [r"\frac{1}{2} mg", "1/2 mg", "0.5 mgh"]),
    (r"\boxed{\frac{1}{2} mg}", [r"\frac{mg}{2}"], ["0.5", r"\frac{1}{2} mL"]),
    (r"\boxed{2 m^3}", ["2", "2 m^3", "2 m³", "2 cubic metres"], ["2 m^2", "2 m", "2 cm^3"]),
    (r"\boxed{4 V}", ["4", "4 volts", r"4\text{ V}"], ["4 A", "4 mV", r"4\,\mathrm{A}"]),
    (r"\boxed{3 \text{ m s}^{-1}}", ["3 m/s"], ["3 m/s^2", "3 km/h"]),
    ("Answer: 5 cm", ["5", "5 cm", "5cm"], ["5 km"]),
    (r"\boxed{30}", ["30°C", "30 °F", r"30^\circ C", "30 oz", "30 lbs", "30 mph"], ["31°C"]),
    (r"\boxed{30^{\circ}\text{C}}", ["30°C", "30"], ["30°F"]),
    # Spellings
    (r"\boxed{0.000772}", ["1/1296"], ["1/1297", "0.000773"]),
    (r"\boxed{\frac{1}{1296}}", ["0.000772", "0.0007716", "7.72e-4"], ["0.00077", "0.000771", "0.0007719"]),
    (r"\boxed{1.234e-10}", ["1.234e-10"], ["1.231e-10"]),
    (r"\boxed{3 \times 10^{-5}}", ["3e-5", 0.00003, "0.00003 (metres)", "3E-05", "3,0E-05"], ["3e-6", 0, 3]),
    (r"\boxed{0.000025}", [0.000025, "2.5 x 10^-5 m/s", "2.5\xd710⁻⁵"], [0.0000251]),
    (r"\boxed{0}", [0, "0.0"], [1e-7, r"2\times10^{-20}", "1 000"]),
    (r"\boxed{x = 2 \cdot 10^{-20}}", [2e-20], [3e-20, r"3\times10^{-20}"]),
    (r"\boxed{602000000000000000000000}", [6.02e23, "6.02e23"], [6.03e23]),
    (r"\boxed{2e - 1}", ["2e-1"], [0.2]),
    (r"\boxed{\frac{1}{2}}", ["\frac{1}{2}", "0,5", ".5"], ["\frac{1}{3}"]),
    (r"\boxed{0.333333}", ["1/3"], ["0.3333"]),
    (r"\boxed{2.5}", ["2,5", "2,5 kg", "2 1/2", "€2.50", "2.5°", "2.5 km/h", "2.5 square feet"], ["2, 5", "25"]),
    (r"\boxed{1234.5}", ["1.234,5", "1 234.5", r"1\,234.5"], ["1.2345"]),
    (r"\boxed{5000000}", ["5 million"], ["5"]),
    (r"\boxed{2}", ["2 apples", "2.", "2(m)", "≈ 2"], ["2 xy", "2 pi", "2 r^2", "2 million", "2 or 3", "2 (x)"]),
    (r"\boxed{2m^2}", ["2 m^2"], ["2"]),
    (r"\boxed{\text{true}}", [True, "TRUE"], [False]),
    (r"\boxed{2\sqrt{3}}", ["2√3", "2*sqrt(3)"], ["√3"]),
    ("There are 12 500 of them", ["12500"], ["500"]),
    (r"\boxed{18}", ["The answer is 18", "She has 18 eggs left.", "18 eggs."], ["all numbers except 18"]),
    ("Answer: x ≈ 5", ["5"], ["6"]),
    ("It is .25", ["0.25"], ["25"]),
    ("Il reste 3,75 euros", ["3.75"], ["75"]),
    ("It is 4e-3.", ["0.004"], ["3", "-3", "4"]),
    (
        r"\boxed{4}",
        ["She has 2 + 2 = 4.\n#### 4", r"<think>\boxed{3}</think> So $\boxed{4}$."],
        [r"So \boxed{3}, not 4"],
    ),
]


@pytest.mark.parametrize(("response", "right", "wrong"), RESPONSES, ids=[case[0][-50:] for case in RESPONSES])
def test_a_response_earns_the_reward_only_for_its_final_answer(response, right, wrong):
    assert [truth for truth in right + wrong if math_reward("", response, truth)] == right


def test_reasoning_that_never_closes_gets_the_value_of_a_wrong_answer():
    assert math_reward("", GUESS, "12", wrong=-1) == -1


@pytest.mark.parametrize(
    ("response", "right", "formed"),
    [
        ("<think>\n6 x 9 = 54.</think> \\boxed{54}", 1, 1),
        (r"6 x 9 = 54.</think> \boxed{54}", 1, 0),
        (ANALYSIS + "6 x 9" + FINAL + r"\boxed{54}", 1, 1),
        (r"<think>\boxed{54}", 0, 0),
        (r"<think>\boxed{54}</think> It is 45.", 0, 0),
        (r"<think>a</think>\boxed{45} or \boxed{54}", 0, 1),
    ],
)
def test_math_format_grades_the_boxes_after_the_reasoning(response, right, formed):
    assert math_format_reward("", response, "54") == {
        "score": 0.9 * right + 0.1 * formed,
        "acc": right,
        "format": formed,
    }


@pytest.mark.parametrize("unit", ["#", "Answer: ", r"\boxed{", r"\boxed{1},", "$1 ", r"\(", "(", "1,", " ", "<think>"])
def test_a_huge_response_is_graded(unit):
    filler = unit * (50_000 // len(unit))
    assert math_reward("", filler, "7") == math_reward("", rf"\boxed{{{filler}}}", "7") == 0
    assert math_reward("", filler + r"</think>\boxed{7}", "7") == 1


def random_value(draw):
    return Decimal(draw.choice([-1, 1]) * draw.randrange(1, 10_000)).scaleb(draw.randrange(-14, 8))


def spellings(value):
    ratio, (mantissa, power) = Fraction(value), f"{value:e}".split("e")
    return [
        f"{value:f}",
        f"{value:,f}",
        f"{value:e}",
        f"{value:E}",
        f"{value:f} metres",
        rf"{mantissa} \times 10^{{{int(power)}}}",
        f"{ratio.numerator}/{ratio.denominator}",
        rf"{'-' * (value < 0)}\frac{{{abs(ratio.numerator)}}}{{{ratio.denominator}}}",
    ]


def reply(draw, value):
    forms = [r"So \boxed{{{}}}.", "Answer: {}", "#### {}", "<answer>{}</answer>", "In 2 steps we get ${}$."]
    spelling = draw.choice(spellings(value))
    return draw.choice(forms).format(spelling).replace(" metres$", "$ metres")


def test_equal_values_earn_the_reward_in_every_spelling_and_others_do_not():
    draw = random.Random(0)
    for _ in range(60):
        value = random_value(draw)
        truth = draw.choice([*spellings(value), float(value)])
        other = draw.choice([-value, value * 10, value / 10, value * Decimal("1.01"), value + 1, Decimal(0)])
        assert math_reward("", response := reply(draw, value), truth) == 1, (response, truth)
        assert math_reward("", response := reply(draw, other), truth) == 0, (response, truth)


def test_nothing_within_the_reasoning_changes_a_reward():
    draw = random.Random(1)
    scraps = [
        r"\boxed{7}",
        r"\boxed{8} and ",
        r"\boxed{",
        "Answer: 7\n",
        "#### 8",
        "<answer>7",
        "$",
        "7",
        "<think>",
        "}",
    ]
    for _ in range(200):
        opening, closing = draw.choice(REASONING)
        thought = "".join(draw.choices(scraps, k=draw.randrange(8)))
        text, score = draw.choice([(r"\boxed{7}", 1), ("It is 7.", 1), (r"\boxed{8}", 0), ("8", 0), ("No idea.", 0)])
        response = opening + thought + closing + text
        assert math_reward("", response, "7") == score, response
        assert math_format_reward("", response, "7")["acc"] == (text == r"\boxed{7}"), response
        assert math_reward("", opening + thought + text, "7") == 0, response
