"""Has the verifiers service play one task against the policy. It needs nothing of verifiers' own."""

import os

import httpx


async def run(base_url: str, api_key: str, model: str, task: int) -> float:
    request = {"base_url": base_url, "api_key": api_key, "model": model, "task": task}
    async with httpx.AsyncClient(timeout=None, trust_env=False, verify=False) as client:  # plain HTTP, on loopback
        response = await client.post(f"{os.environ['RL_SERVICE_VERIFIERS_URL']}/episode", json=request)
    if response.is_error:
        raise httpx.HTTPStatusError(response.text, request=response.request, response=response)
    return response.json()["reward"]
