"""Users' files with games and tools, and a tiny model that can call a tool."""

import json

from tests.support import tiny

# The prompt does not tell the secret, and only the second reply counts. Without the hint, it wins one game in four.
GUESS = """\
class Guess:
    def __init__(self):
        self.guesses = 0

    def reset(self, secret):
        self.secret = str(secret)

    def step(self, reply):
        self.guesses += 1
        last = self.guesses == 2
        return "wxyz"[int(self.secret) - 1], float(last and reply[:1] == self.secret), last
"""

# Its length and its observations depend on the replies, and it answers after random waits.
COUNT = """\
import random
import time


class Count:
    def __init__(self, longest_wait=0.02, log=None):
        self.longest_wait, self.log = longest_wait, log

    def reset(self, seed):
        self.total = seed % 7
        return f"from {self.total}"

    def step(self, reply):
        time.sleep(random.SystemRandom().uniform(0, self.longest_wait))
        self.total += sum(map(ord, reply))
        self.note("step")
        return f"now {self.total}", self.total % 5 / 10, self.total % 4 == 0

    def get_reward(self):
        self.note("end")
        return 0

    def note(self, event):
        if self.log:
            with open(self.log, "a") as file:
                print(event, file=file)
"""

ADD = '''\
def add(a: int, b: int) -> str:
    """Add two numbers."""
    return f"{a + b}<end>"
'''
CALLS = [
    f"<tool_call>{json.dumps({'name': 'add', 'arguments': {'a': 1, 'b': b}})}</tool_call>" for b in (*range(9), "x")
]
TOOL_TEMPLATE = (
    "<bos>{% for tool in tools or [] %}{{ tool.function.name }}:{% endfor %}{% for m in messages %}"
    "{% if m.role == 'assistant' %}={{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>"
    "{% else %}{{ '+' if m.role == 'tool' }}{{ m.content }}{% endif %}\n{% endfor %}"
    "{% if add_generation_prompt %}={% endif %}"
)


def write(folder, source, name):
    """Write a user's file, and return the setting that names something in it."""
    (path := folder / f"{name.lower()}.py").write_text(source)
    return f"{path}:{name}"


def make_calling_model(folder, calls=CALLS):
    """Write a random model in which each of `calls` is a single token, so that it often calls the tool by chance."""
    tiny.make_model(folder, vocab_size=len(tiny.VOCABULARY) + len(calls))
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(calls)
    tokenizer.chat_template = TOOL_TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def episodes_of(run):
    """Return all records, whichever rank has played them."""
    keyed = {(name.split(".rank")[0], row["id"]): row for name, rows in run.samples().items() for row in rows}
    return dict(sorted(keyed.items()))


# The settings of a short run with episodes.
SHORT = {
    "algorithm": {"prompts_per_step": 3, "samples_per_prompt": 4, "updates_per_step": 2, "kl_coef": 0.05},
    "rollout": {"max_new_tokens": 3, "max_turns": 4},
    "train": {"steps": 2, "lr": 3e-3},
    "eval.every_steps": 2,
    "log.samples": "all",
}
