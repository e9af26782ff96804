"""The manual matches the product."""

import re
import runpy
from pathlib import Path

import pytest

from launcher.config import settings
from trainer.core import schema

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_settings_page_is_current():
    written = runpy.run_path(ROOT / "scripts/settings_page.py")
    assert written["PAGE"].read_text() == written["page"](), "run scripts/settings_page.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_example_recipe_and_profile_render(user):
    recipe, profile = (
        re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL)[1]
        for name in ("settings.md", "clusters.md")
    )
    user.write("base.yaml", "seed: 1")
    user.profile("ours", profile)
    for name in ("train.jsonl", "test.jsonl"):
        user.write(name, (user.folder / "data.jsonl").read_text())
    script = user.script(f"recipe={user.write('example.yaml', recipe)}", "cluster=ours")
    assert "--nodes=1" in script and "--account=" in script and "export NCCL_NVLS_ENABLE=0" in script


def test_the_guide_can_be_followed_up_to_the_queue(user, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(user.folder / "hub"))
    text = (ROOT / "docs/guide.md").read_text()
    profile, *written = re.findall(r"```(?:yaml|python)\n(.*?)```", text, re.DOTALL)
    user.profile("ours", profile)
    for name, content in zip(("reward.py", "mine.yaml", "large.yaml"), written, strict=True):
        user.write(name, content)
    for name in ("train.jsonl", "test.jsonl"):
        user.write(name, re.search(r'`({"prompt".*?})`', text)[1] + "\n")
    commands = re.findall(r"^python -m launcher (plan|submit) (.*?)(?: --follow)?$", text, re.MULTILINE)
    assert len(commands) == 5
    for command, arguments in commands:
        words = arguments.split()
        assert "\nfits " in user("plan", *words).stdout if command == "plan" else user.script(*words)


@pytest.mark.parametrize(("page", "pattern"), [("tuning.md", r".+"), ("migrating.md", r"(?m)^\|[^|]*|^[- ] .*")])
def test_advice_names_real_settings(page, pattern):
    ours = " ".join(re.findall(pattern, (ROOT / "docs" / page).read_text()))
    named = set(re.findall(r"`([a-z]+\.[a-z_]+)", ours))
    assert len(named) > 15 and named <= set(schema.keys(settings.Training))
