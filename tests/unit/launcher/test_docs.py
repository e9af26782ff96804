"""The manual matches the product."""

import dataclasses
import re
import runpy
from pathlib import Path

import pytest

from launcher.config import settings
from launcher.runs import attempts, status
from trainer.config import OPERATIONAL
from trainer.core import schema

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page: Path) -> str:
    """Return the page's text without its code blocks."""
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page: Path) -> set[str]:
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> list[str]:
    """Return the page's relative links that lead to a missing file or a missing heading."""
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def section(name: str, heading: str) -> str:
    """Return the text under a second-level heading of a page in docs/."""
    return (ROOT / "docs" / name).read_text().split(f"\n## {heading}\n")[1].partition("\n## ")[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_existing_files_and_headings(page):
    assert broken_links(page) == []


def test_the_link_check_finds_missing_files_and_headings(tmp_path):
    (tmp_path / "other.md").write_text("## The `math` reward\n\n```\n# a comment\n```\n")
    good, bad = ["other.md", "other.md#the-math-reward", "#top"], ["gone.md", "other.md#a-comment", "#gone"]
    (tmp_path / "page.md").write_text("# Top\n\n" + " ".join(f"[text]({link})" for link in good + bad))
    assert broken_links(tmp_path / "page.md") == bad


def test_the_generated_tables_are_current():
    pages = runpy.run_path(ROOT / "scripts/reference_pages.py")["pages"]()
    assert {page: page.read_text() for page in pages} == pages, "run scripts/reference_pages.py"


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


def test_getting_started_can_be_followed_up_to_the_queue(user, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(user.folder / "hub"))
    text = (ROOT / "docs/getting-started.md").read_text()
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
    shown = re.search(r"```text\n(model .*?)```", text, re.DOTALL)[1].splitlines()
    assert set(shown) <= set(user("plan", *commands[0][1].split()).stdout.splitlines())


def test_the_example_plan_is_what_plan_prints(user):
    example = re.search(
        r"\$ python -m launcher (.*?[^\\])\n(.*?)```", section("planning.md", "Reading a plan"), re.DOTALL
    )
    assert user(*example[1].replace("\\", "").split()).stdout == example[2]


def test_every_setting_that_a_resume_may_change_is_listed():
    listed = section("runs.md", "Resuming").split("### What a resume may change")[1].partition("###")[0]
    keys = {key + "*" * key.endswith(".") for key in OPERATIONAL} - {"version", "name", "runs_dir", "from"}
    assert [key for key in sorted(keys) if f"`{key}`" not in listed] == []


def test_every_field_of_a_status_is_listed():
    listed = section("runs.md", "Commands").partition("### Status as JSON")[2]
    names = [field.name for each in (status.Status, attempts.AttemptStatus) for field in dataclasses.fields(each)]
    assert [name for name in names if f"`{name}`" not in listed] == []


@pytest.mark.parametrize(
    ("page", "heading", "pattern"),
    [
        ("models-and-scaling.md", "Tuning", r".+"),
        ("runs.md", "Resuming", r"(?m)^\|.*"),
        # Only the table's second column, since the others hold the keys of verl and NeMo RL.
        ("coming-from-verl.md", "Equivalent settings", r"(?m)^\|[^|]*\| ((?:(?!`log\.)[^|])*)"),
    ],
)
def test_advice_names_real_settings(page, heading, pattern):
    ours = " ".join(re.findall(pattern, section(page, heading)))
    named = set(re.findall(r"`([a-z]+\.[a-z_]+)", ours)) - {"metrics.jsonl"}
    assert len(named) > 15 and named <= set(schema.keys(settings.Training))
