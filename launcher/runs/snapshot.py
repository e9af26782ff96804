"""Copies the code that a run depends on into its directory, so that later edits do not affect the run."""

import glob
import os
import shutil
from pathlib import Path

import trainer
from launcher.config.settings import Training
from launcher.runs import reward_code, reward_files
from trainer.config.commands import SCRIPTS
from trainer.environments import specs
from trainer.records import service_code, user_code
from trainer.records.user_code import CodeFolder

COPY_BYTES = 256 << 20  # for each input; files beyond this are only fingerprinted


def take(target: Path, settings: Training, workdir: Path) -> None:
    """Copy the trainer package, the user's code and the files that this code names into `target`."""
    shutil.rmtree(target, ignore_errors=True)
    package = Path(trainer.__file__).parent
    for parent, _, names in os.walk(package):
        if wanted := [name for name in names if name.endswith((".py", ".json"))]:
            (copy := target / os.path.relpath(parent, package.parent)).mkdir(parents=True, exist_ok=True)
            for name in wanted:
                (copy / name).write_bytes(Path(parent, name).read_bytes())
    for folder in user_code.folders(settings):
        code = _code_in(folder, settings)
        (copy := target / folder.name).mkdir(0o700)  # it may hold a secret that only the original's folder protects
        for source in code.files:
            (file := copy / source.relative_to(folder.original)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, file)
        if folder.key != "reward":
            (copy / specs.ORIGINAL).write_bytes(os.fsencode(folder.original))
        started_in = folder.original if folder.key == "services" else workdir
        found = reward_files.find(code, started_in, Path(settings.runs_dir))
        if folder.key == "services":  # their code is not imported from the copy, so it is pinned as other files are
            found.certain.extend(glob.escape(str(file)) for file in sorted(code.files))
        reward_files.pin(target, folder, found, started_in, COPY_BYTES)


def edited(target: Path, settings: Training) -> list[CodeFolder]:
    """Return the folders whose code differs from its copy in `target`. A deleted file does not count."""

    def differs(folder: CodeFolder, copy: Path) -> bool:
        original = folder.original / copy.relative_to(target / folder.name)
        is_code = copy.suffix in SCRIPTS or specs.is_configuration(copy.name)
        return is_code and original.is_file() and original.read_bytes() != copy.read_bytes()

    folders = [each for each in user_code.folders(settings) if each.key != "services"]  # `Inputs.verify` names those
    return [each for each in folders if any(differs(each, copy) for copy in (target / each.name).rglob("*"))]


def _code_in(folder: CodeFolder, settings: Training) -> reward_files.Code:
    home, named = folder.original, [each for each in user_code.named(settings) if each.folder.name == folder.name]
    files: set[Path] = set()
    for file in (each.file for each in named if each.file != home):
        files |= reward_code.modules(file) if file.suffix == ".py" else {file}
    for service in settings.services.values() if folder.key == "services" else ():
        for file in service_code.inside(service) if Path(service.folder) == home else ():
            files |= reward_code.modules(file) | reward_code.modules(file, home) if file.suffix == ".py" else {file}
    targets = (target for view in settings.views for target in specs.tool_targets(view))
    configured = [target for target in targets if target.folder == home and folder.key in ("environment", "tools")]
    for target in configured:
        files |= reward_code.modules(target.file, home) if target.file else set()
    return reward_files.Code(home, files, [each.arguments for each in named], [target.config for target in configured])
