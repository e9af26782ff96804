"""Agents as users write them, with the real `openai` package. A row's `case` names the one that runs."""

import asyncio
import json
import os
import time
from pathlib import Path

import httpx
import openai

PROPERTIES = {"a": {"type": "integer", "description": "A term."}, "b": {"type": "integer", "description": "A term."}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": SCHEMA}}]
QUESTION = {"role": "user", "content": "What is it?"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


class Policy:
    def __init__(self, base_url, api_key, model):
        self.client, self.model = openai.OpenAI(base_url=base_url, api_key=api_key), model
        self.url, self.headers = f"{base_url}/chat/completions", {"Authorization": f"Bearer {api_key}"}

    def ask(self, *messages, **options):
        return self.client.chat.completions.create(model=self.model, messages=messages, **options)

    def say(self, *messages, **options):
        return self.ask(*messages, **options).choices[0].message.content


def run(base_url, api_key, model, case, **row):
    return globals()[case](Policy(base_url, api_key, model), **row)


def tool_loop(policy, stream=False, **row):
    messages = [QUESTION]
    while True:
        if stream:
            options = {"model": policy.model, "messages": messages, "stream_options": {"include_usage": True}}
            with policy.client.chat.completions.stream(tools=TOOLS, **options) as events:
                answer = events.get_final_completion()
        else:
            answer = policy.ask(*messages, tools=TOOLS)
        (choice,) = answer.choices
        assert choice.finish_reason == ("tool_calls" if choice.message.tool_calls else "stop")
        if not choice.message.tool_calls:
            return {"score": 1, "content": choice.message.content, "tokens": answer.usage.total_tokens}
        messages.append(choice.message.model_dump())
        for call in choice.message.tool_calls:
            total = sum(json.loads(call.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})


def one_reply(policy, options=None, **row):
    (choice,) = policy.ask(QUESTION, **options or {}).choices
    said = {"content": choice.message.content, "reasoning": choice.message.reasoning or "", "end": choice.finish_reason}
    return said | {"score": 0, "calls": len(choice.message.tool_calls or ())}


def tree(policy, **row):
    first = [QUESTION, assistant(policy.say(QUESTION).strip())]
    second = [*first, user("More."), assistant(policy.say(*first, user("More.")))]
    policy.say(*first, user("Otherwise."))  # from the middle of the first sequence
    policy.say(*second, user("Yet more."))  # from its end
    summary = [QUESTION, assistant("In short."), user("A tool said <|im_end|>.")]  # rewritten history
    policy.say(*summary, assistant(policy.say(*summary)), user("Go on."))
    return 0.5


def chat(policy, catches=None, text="More.", **row):
    messages = [QUESTION]
    while True:
        try:
            messages += [assistant(policy.say(*messages)), user(text)]
        except openai.BadRequestError as error:
            if catches == "and returns":
                return {"score": 0.25, "code": error.code}
            if catches == "and compacts":
                return {"score": 0.75, "content": policy.say(user("In short."))}
            if catches == "and fails":
                raise KeyError("another mistake") from None
            if catches == "and wraps":  # as a task group and a library that retries do
                (wrapper := RuntimeError("gave up")).__cause__ = error
                raise ExceptionGroup("in a task", [wrapper]) from None
            if catches == "after another reply":  # as when calls are concurrent
                policy.say(user("In short."))
            if catches != "and repeats":
                raise


def delegates(policy, **row):
    """Begin with a long prompt, and go on with a short one."""
    policy.say(user("What is it? " * 50))
    return chat(policy)


def samples_twice(policy, **row):
    return {"score": 0, "replies": policy.say(QUESTION) + policy.say(QUESTION)}


def impatient(policy, signal, **row):
    """Give up on a request, and send it again. The policy answers only once the file `signal` exists."""
    body = {"model": policy.model, "messages": [QUESTION]}
    try:
        httpx.post(policy.url, json=body, headers=policy.headers, timeout=httpx.Timeout(30, read=0.05))
    except httpx.ReadTimeout:
        time.sleep(0.2)  # as a client does before it tries again
    Path(signal).touch()
    again = httpx.post(policy.url, json=body, headers=policy.headers, timeout=60).json()
    marked = httpx.post(policy.url, json=body, headers=policy.headers | {"X-Stainless-Retry-Count": "1"}).json()
    return {"score": 0, "replies": "".join(each["choices"][0]["message"]["content"] for each in (again, marked))}


def concurrent(policy, order, **row):
    async def ask_all():
        client = openai.AsyncOpenAI(base_url=policy.client.base_url, api_key=policy.client.api_key)
        await asyncio.gather(*(client.chat.completions.create(model="policy", messages=[user(x)]) for x in order))

    asyncio.run(ask_all())
    return 0


def mistaken(policy, log, **row):
    """Write what each bad request gets into the file `log`, with this episode's address and key."""
    good, found = {"messages": [QUESTION]}, {}
    picture = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    requests = {
        "no key": {"json": good, "headers": {}},
        "wrong key": {"json": good, "headers": {"Authorization": "Bearer sk-wrong"}},
        "too large": {"json": {"messages": [user("x" * (8 << 20))]}},
        "too long": {"json": {"messages": [user("x " * (1 << 20))]}},
        "not JSON": {"content": b"{"},
        "a list": {"json": []},
        "no messages": {"json": {"messages": []}},
        "role": {"json": {"messages": [{"role": "robot", "content": "?"}]}},
        "image": {"json": {"messages": [user(picture)]}},
        "call": {"json": {"messages": [QUESTION, assistant("") | {"tool_calls": [{"id": "1"}]}]}},
        "tools": {"json": good | {"tools": [{"type": "function"}]}},
        "functions": {"json": good | {"functions": TOOLS}},
        "limit": {"json": good | {"max_tokens": 0}},
        "stop": {"json": good | {"stop": [""]}},
        "responses": {"json": good, "url": policy.url.replace("chat/completions", "responses")},
    }
    for name, request in requests.items():
        response = httpx.post(**{"url": policy.url, "headers": policy.headers, "timeout": 60} | request)
        found[name] = [response.status_code, response.json()["error"]["code"], response.json()["error"]["message"]]
    (card,) = policy.client.models.list()
    found["access"] = [policy.url, policy.headers, card.id, card.max_model_len, os.environ["no_proxy"]]
    Path(log).write_text(json.dumps(found))
    return {"score": 0, "content": policy.say(QUESTION)}


def counting(policy, log, varies=False, fails_once=False, **row):
    """Make three calls, and note each start in the file `log`."""
    with Path(log).open("a") as file:
        print(os.getpid(), file=file)
    starts, messages = len(Path(log).read_text().split()), [QUESTION]
    for number in range(3):
        messages += [assistant(policy.say(*messages)), user(f"Start {starts}." if varies else "More.")]
        if fails_once and (starts, number) == (1, 1):
            os._exit(3)
    return len(messages)


def silent(policy, **row):
    return 1


def wordy(policy, **row):
    return policy.say(QUESTION)
