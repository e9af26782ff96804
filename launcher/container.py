"""Starts the ranks in a pyxis or Apptainer image, with the run's paths where they are outside it."""

from collections.abc import Iterable
from pathlib import Path

from launcher.profiles import Container
from trainer.errors import UserError


def prefix(container: Container, device: str, paths: Iterable[Path]) -> list[str]:
    """What stands between srun's own options and the rank's command."""
    if not container.image:
        return []
    given = [mount if ":" in mount else f"{mount}:{mount}" for mount in container.mounts]
    targets = {mount.split(":")[1] for mount in given}
    mounts = [f"{path}:{path}" for path in _roots(paths) if str(path) not in targets] + given
    if container.runtime == "pyxis":
        return [
            f"--container-image={container.image}",
            f"--container-mounts={','.join(mounts)}",
            "--no-container-mount-home",
        ]
    return ["apptainer", "exec", *["--nv"] * (device == "cuda"), "--bind", ",".join(mounts), container.image]


def _roots(paths: Iterable[Path]) -> list[Path]:
    """The fewest folders and files that hold all of `paths`, and what symbolic links in them lead to."""
    wanted = set()
    for path in paths:
        linked = [child.resolve().parent for child in path.glob("*") if child.is_symlink() and child.is_file()]
        wanted |= {path, path.resolve(), *linked}
    wanted.discard(Path("/"))
    for path in wanted:
        if set(str(path)) & set(",:"):
            raise UserError(f"{path}: a container cannot mount a path with `,` or `:`; rename it")
    return sorted(path for path in wanted if not wanted.intersection(path.parents))
