"""A deterministic agent whose course depends on the replies. It also runs as a command."""

import json
import os
import sys
import urllib.request
from pathlib import Path


def run(base_url, api_key, model, seed):
    total, messages = seed % 7, [{"role": "user", "content": f"from {seed % 7}"}]
    for _ in range(4):
        body = json.dumps({"model": model, "messages": messages}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        with urllib.request.urlopen(request) as response:
            reply = json.load(response)["choices"][0]["message"]
        total += sum(map(ord, reply["content"]))
        news = {"role": "user", "content": f"now {total}"}
        # It goes on, or goes back by one turn, or starts afresh.
        messages = [[*messages, reply, news], [*messages, reply, news], [*messages[:-1], news], [news]][total % 4]
    if judge := os.environ.get("RL_SERVICE_JUDGE_URL"):
        with urllib.request.urlopen(judge, reply["content"].encode()) as verdict:
            return total % 5 / 4 + float(verdict.read())
    return total % 5 / 4


if __name__ == "__main__":
    access = [os.environ[f"OPENAI_{name}"] for name in ("BASE_URL", "API_KEY", "MODEL")]
    assert os.environ["OPENAI_API_BASE"] == access[0]
    Path(os.environ["RL_REWARD_FILE"]).write_text(str(run(*access, json.load(sys.stdin)["seed"])))
