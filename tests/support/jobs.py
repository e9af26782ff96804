"""Settings for whole jobs that train a tiny model."""

from tests.support import tiny

TWO_NODES = ("cluster=gb200", "cluster.device=cpu", "cluster.gpus_per_node=1", "gpus=2")


def task(user, model, reward=tiny.REWARD):
    data, reward = tiny.make_data(user.folder / "data.jsonl"), tiny.make_reward(user.folder / "reward.py", reward)
    return [f"model.path={model}", f"data.train={data}", f"reward={reward}", *tiny.overrides(tiny.LEARNS)]
