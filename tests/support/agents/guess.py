"""An agent that knows nothing of the trainer. Only the hint after its first guess tells the secret."""

import os
import urllib.request

from openai import AsyncOpenAI


async def run(base_url, api_key, model, secret):
    client, messages = AsyncOpenAI(base_url=base_url, api_key=api_key), [{"role": "user", "content": "?"}]
    for _ in range(2):
        answer = await client.chat.completions.create(model=model, messages=messages, temperature=0.2)
        messages += [answer.choices[0].message, {"role": "user", "content": "wxyz"[secret - 1]}]
    guess = f"{secret}={answer.choices[0].message.content}"
    with urllib.request.urlopen(os.environ["RL_SERVICE_JUDGE_URL"], guess.encode()) as verdict:
        return float(verdict.read())
