"""Checks a run's environment, tools and agent before the run is queued."""

from pathlib import Path

from launcher import console
from launcher.checks import commands, reward_imports
from launcher.config.settings import Training
from trainer import rewards
from trainer.core.errors import UserError
from trainer.data import Dataset, Split, call_formats, seams
from trainer.data.rendering import Renderer
from trainer.environments import check as parsed
from trainer.environments import check_agent, columns, specs
from trainer.environments.specs import Source


def check(settings: Training) -> None:
    """Check the files of each source's environment and tools, and their imports."""
    views = [view for view in settings.views if view.multi_turn]
    for view in views:
        with view.origin.explaining():
            _check_agent(view) if view.agent else _check_source(view)
    if (parser := settings.rollout.tool_parser) and all(not view.tools and parsed.takes_text(view) for view in views):
        raise UserError(f"rollout.tool_parser={parser}: has no effect, since the environment has no tools; remove it")


def _check_agent(settings: Training) -> None:
    check_agent.check(settings)
    if (target := specs.agent_target(settings)) and target.file:
        reward_imports.check(settings, target.file, target.setting)
    if agent := specs.agent_command(settings):
        folder = next((script.parent for script in agent.scripts), Path.cwd())
        command = commands.Command(agent.setting, agent.words, folder)
        commands.check_scripts(settings, command, map(str, agent.scripts))
        commands.check_program(settings, command)


def _check_source(settings: Training) -> None:
    parsed.check(settings)
    targets = filter(None, [specs.environment_target(settings), *specs.tool_targets(settings)])
    for file, target in {target.file: target for target in targets if target.file}.items():
        reward_imports.check(settings, file, target.setting, target.folder, provided={"verl"})
    if settings.scores and not rewards.locate(settings.reward) and (classes := parsed.verl_tools(settings)):
        notice = (
            f"{classes[0].setting}: the rewards that verl's tools return do not count with reward={settings.reward}; "
            'to use them, give a reward of your own that reads extra_info["tool_rewards"]'
        )
        console.notice(settings.origin.explain(notice))


def check_template(settings: Training, renderer: Renderer) -> None:
    """Check that the chat template and the tool parser can carry the episodes, as far as parsing tells their kind."""
    if settings.agent:  # whether it uses tools shows only in its calls
        for notice in seams.check_template(renderer, has_tools=False, takes_text=True):
            console.notice(settings.origin.explain(notice))
        if settings.rollout.tool_parser:
            call_formats.choose(renderer, settings.rollout.tool_parser)
        return
    takes_text = parsed.takes_text(settings)
    has_tools = bool(settings.tools) or takes_text is False
    if has_tools or takes_text:
        for notice in seams.check(renderer, settings, has_tools, bool(takes_text)):
            console.notice(settings.origin.explain(notice))


def check_rows(settings: Training, split: Split, dataset: Dataset, source: Source) -> None:
    """Refuse the first row that lacks a column which the user's code requires, or a prompt that nothing supplies."""
    if not settings.runs_task:
        return
    if settings.agent and dataset.first_with_images:
        raise UserError(
            f"data.{split}: {dataset.first_with_images} has images, but an agent's messages can only be text; remove "
            "them, or write the task as an `environment`"
        )
    required = columns.required(settings, source)
    needs_prompt = not (settings.agent or parsed.may_write_prompt(settings, source))
    taker = "the agent" if settings.agent else "the environment's `reset`"

    def first_problem() -> tuple[int, str] | None:
        for index in range(len(dataset)):
            row = dataset[index]
            present = [*dict.fromkeys([*(row.columns or ()), *row.extra_info])]
            if missing := sorted(required.difference(present)):
                return index, (
                    f"has no `{missing[0]}` (its columns: {', '.join(present) or 'none':.200}), which "
                    f"{taker} requires; add the column, or give the parameter a default"
                )
            if needs_prompt and not any(message["content"] for message in row.messages):
                return index, "has no prompt, and the environment has no `reset` to supply one; add either"
        return None

    if (required or needs_prompt) and (
        found := dataset.derived(("reset", sorted(required), needs_prompt), first_problem)
    ):
        raise UserError(f"data.{split}: {dataset.where(found[0])} {found[1]}")
