"""Cluster profiles: what a site's machines are, and how to ask for them."""

import copy
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from launcher.config import overrides
from trainer.config import only
from trainer.core import schema
from trainer.core.errors import UserError
from trainer.core.schema import Section
from trainer.settings import absolute

FORMAT = 1
SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|API_?KEY|ACCESS_KEY)($|_)", re.IGNORECASE)
JOB_VARIABLES = re.compile(r"(LOCAL_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|(RL|SLURM|SBATCH|SRUN)_\w+")
VARIABLE = re.compile(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", re.ASCII)
APPTAINER_IMAGE = re.compile(r"\.sif$|^(oras|library)://")
MAX_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
OURS = "the launcher depends on its own value, so leave it out"
# Options of sbatch and srun that cannot be passed through, and what to do instead.
RESERVED = {
    "job-name": "set name",
    "time": "set time",
    "nodes ntasks ntasks-per-node gpus": "set gpus or nodes",
    "gpus-per-node gres": "set cluster.gpus_per_node or cluster.gres",
    "gpus-per-task gpu-bind ntasks-per-gpu": "every task must see all its node's GPUs, so leave it out",
    "cpus-per-task cpus-per-gpu": "set cluster.cpus_per_task",
    "account": "set cluster.account",
    "partition": "set cluster.partition",
    "qos": "set cluster.qos",
    "segment": "set cluster.segment",
    "requeue no-requeue": "set cluster.requeue",
    "signal": "set cluster.signal_seconds",
    "array chdir error output open-mode parsable quiet wait wrap test-only label kill-on-bad-exit clusters": OURS,
}
SLURM_ONLY = ("account", "partition", "qos", "gres", "segment", "nodes_per_rack", "requeue", "sbatch", "srun")


def _one_line(text: str) -> str:
    if not text or not text.isprintable():
        hidden = next((f"; remove its {letter!a}" for letter in text if not letter.isprintable()), "")
        raise ValueError(f"must be one line of printable text{hidden}")
    return text


def _variables(values: dict[str, str | None]) -> dict[str, str | None]:
    for name, value in values.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in (value or ""):
            raise ValueError(f"cluster.env.{name}: is not an environment variable; use letters, digits and `_`")
        if SECRET.search(name) and not name.endswith(("_PATH", "_FILE")):
            raise ValueError(
                f"cluster.env.{name}: looks like a secret, and would be stored in the run directory; "
                "export it in your shell, from which the job inherits it"
            )
        if JOB_VARIABLES.fullmatch(name):
            raise ValueError(f"cluster.env.{name}={value}: is set by the job itself; leave it out")
    # The launcher adds this one itself, so a null must last until then.
    return {name: value for name, value in values.items() if value is not None or name == MAX_CONNECTIONS}


def _options(values: Any) -> Any:
    """Takes `{exclude: n1, hold: true}`, or `[--exclude=n1, --hold]`."""
    if isinstance(values, list) and all(isinstance(item, str) for item in values):
        values = {name: value or "true" for name, _, value in (item.partition("=") for item in values)}
    if not isinstance(values, dict):
        return values
    options = {name.removeprefix("--").replace("_", "-"): value for name, value in values.items()}
    for name, value in options.items():
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise ValueError(f"cluster: `{name}` is not a Slurm option; write its long name, as in `exclude: n1`")
        for names, remedy in RESERVED.items():
            if name in names.split():
                raise ValueError(f"cluster: --{name}={value} cannot be passed to Slurm; {remedy}")
    return {name: str(value).lower() if isinstance(value, bool) else value for name, value in options.items()}


def _listed(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else _listed(value)


def _on_the_node(folder: str) -> str:
    if not folder.startswith("/") and not VARIABLE.match(folder):
        raise ValueError("must be a folder on each node; begin it with `/`, or with a variable such as $TMPDIR")
    return folder


Line = Annotated[str, AfterValidator(_one_line)]
Lines = Annotated[list[Line], BeforeValidator(_listed)]
Words = Annotated[list[Line], BeforeValidator(_words)]
Options = Annotated[dict[str, Line | None], BeforeValidator(_options)]


class Container(Section):
    image: Line | None = Field(None, description="Run the ranks in this image, which needs bash and the engines.")
    runtime: Literal["pyxis", "apptainer"] = Field(
        "pyxis", description="What runs the image. For a `.sif` file the default is `apptainer`."
    )
    mounts: Lines = Field(
        [], description="`PATH` or `SOURCE:TARGET[:FLAGS]`, besides the run's own paths. The job expands `$VARIABLES`."
    )
    unpack: bool = Field(
        True, description="Apptainer only: unpack the image into `cache_dir`, so that a preempted job can still save."
    )

    @model_validator(mode="before")
    @classmethod
    def _runtime_from_image(cls, values: Any) -> Any:
        if isinstance(values, dict) and APPTAINER_IMAGE.search(str(values.get("image"))):
            return {"runtime": "apptainer"} | values
        return values


class Profile(Section):
    version: Annotated[int, only(FORMAT, "this profile was written for another release of slurm-rl")] = Field(
        FORMAT, description="The format of the profile."
    )
    lineage: list[str] = Field([], description="Filled in: the profiles that were read, the most basic first.")
    scheduler: Literal["slurm", "local"] = Field("slurm", description="`local` runs on this machine.")
    device: Literal["cuda", "cpu", "auto"] = Field("cuda", description="`auto` is for `local` alone.")
    arch: Literal["x86_64", "aarch64"] | None = Field(None, description="The nodes' processors.")
    gpus_per_node: PositiveInt | None = Field(None, description="Ranks on a whole node.")
    gres: Line | None = Field("gpu", description="Slurm's name for the GPUs, such as `gpu:h100`; null if it has none.")
    cpus_per_task: PositiveInt | None = Field(None, description="Default: the rank's share of the node.")
    cpus_per_node: PositiveInt | None = Field(None, description="Sizes a share when sinfo cannot.")
    memory_gib_per_node: PositiveInt | None = Field(None, description="Sizes a share when sinfo cannot.")
    gpu_memory_gib: PositiveFloat | None = Field(None, description="One GPU's memory, for `plan`.")
    compute_capability: PositiveFloat | None = Field(
        None,
        description="The GPUs' generation: 9.0 for Hopper, 10.0 for Blackwell. Default: taken to be before Blackwell.",
    )
    nodes_per_rack: PositiveInt | None = Field(None, description="Nodes in one NVLink domain.")
    segment: NonNegativeInt | None = Field(
        None, description="Nodes kept in one rack. Default: [chosen for the job](clusters.md#racks); 0 leaves it out."
    )
    account: Line | None = Field(None, description="Default: the site's.")
    partition: Line | None = Field(None, description="Default: the site's.")
    qos: Line | None = Field(None, description="Default: the site's.")
    requeue: bool = Field(True, description="False where the site rejects `--requeue`: successor jobs are used.")
    signal_seconds: int = Field(
        120, ge=1, le=65535, description="USR2 comes this long before the time limit, or a fifth of it if that is less."
    )
    sbatch: Options = Field({}, description="Further sbatch options. `true` is a flag; `false` removes one.")
    srun: Options = Field({}, description="Further srun options.")
    modules: Words = Field([], description="For `module load`.")
    setup: Annotated[list[str], BeforeValidator(_listed)] = Field([], description="Shell lines run before the ranks.")
    python: Line | None = Field(None, description="The nodes' Python. Default: this one, or `python3` in an image.")
    container: Container = Field(default_factory=Container)
    wrapper: Words = Field([], description="A command, word by word, that each rank is started under.")
    env: Annotated[dict[str, str | None], AfterValidator(_variables)] = Field(
        {}, description="Variables for the ranks, as literal text. null removes one."
    )
    offline: bool = Field(False, description="The nodes cannot reach the hub, so a run must be fetched before.")
    cache_dir: Annotated[Line, AfterValidator(_on_the_node)] = Field(
        "/tmp", description="A node-local folder for compile caches and unpacked images."
    )
    template: Line | None = Field(None, description="A Jinja file that extends `job.sbatch.j2`.")

    @property
    def name(self) -> str:
        return self.lineage[-1] if self.lineage else "custom"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        container = self.container
        if not container.image and (given := container.model_dump(exclude_defaults=True)):
            key, value = given.popitem()
            raise ValueError(f"cluster.container.{key}={value}: there is no image; set cluster.container.image")
        if container.runtime == "pyxis" and not container.unpack:
            raise ValueError(
                "cluster.container.unpack=false: applies only to cluster.container.runtime=apptainer; drop it"
            )
        if self.offline and (value := self.env.get("HF_HUB_OFFLINE", "1")) != "1":
            raise ValueError(f"cluster.env.HF_HUB_OFFLINE={value}: cluster.offline=true sets it to 1; drop either")
        if self.scheduler == "local":
            for key, value in self.model_dump(include=set(SLURM_ONLY), exclude_defaults=True).items():
                raise ValueError(f"cluster.{key}={value}: cluster={self.name} uses no Slurm; choose one that does")
            if container.image and container.runtime == "pyxis":
                raise ValueError("cluster.container.runtime=pyxis: needs Slurm; use apptainer, or another cluster")
        elif self.device == "auto":
            raise ValueError("cluster.device=auto: a job must say what it needs; choose cuda or cpu")
        elif self.gpus_per_node is None:
            raise ValueError("cluster.gpus_per_node: is required; set it, or add `extends: h100` to the profile")
        return self


def anchor(values: Any, base: Path) -> Any:
    """`values` with the paths in it taken relative to `base`. A bare word is a command, or an image in a registry."""
    if not isinstance(values, dict):
        return values
    values = copy.deepcopy(values)
    container = values.get("container")
    if isinstance(values.get("template"), str):
        values["template"] = absolute(values["template"], base)
    if isinstance(values.get("python"), str) and "/" in values["python"]:
        values["python"] = absolute(values["python"], base)
    if isinstance(container, dict) and isinstance(image := container.get("image"), str):
        is_file = image.startswith((".", "~")) or (image.endswith((".sqsh", ".sif")) and "://" not in image)
        container["image"] = absolute(image, base) if is_file else image
    if isinstance(container, dict) and isinstance(mounts := _listed(container.get("mounts")), list) and mounts:
        container["mounts"] = [_anchor_mount(mount, base) if isinstance(mount, str) else mount for mount in mounts]
    return values


def _anchor_mount(mount: str, base: Path) -> str:
    source, colon, rest = mount.partition(":")
    return mount if VARIABLE.match(source) else absolute(source, base) + colon + rest


def read(spec: Any, base: Path) -> overrides.Layer:
    """A profile with all that it extends."""
    files = overrides.chain("clusters", "cluster", spec, base)
    values: overrides.Layer = {}
    for path, own in files:
        values = overlay(values, anchor(own, path.parent))
    return values | {"lineage": list(dict.fromkeys(path.stem for path, _ in files))}


def overlay(low: overrides.Layer, high: overrides.Layer) -> overrides.Layer:
    high = {key: value for key, value in high.items() if value is not None or key not in MAPPINGS}
    for key in high.keys() & {"sbatch", "srun"}:
        try:
            high[key] = _options(high[key])
        except ValueError as error:
            raise UserError(str(error)) from None
    return overrides.merge(low, high)


MAPPINGS = ("sbatch", "srun", "env", "container")


def validate(values: overrides.Layer) -> Profile:
    return schema.validate(Profile, values, "cluster.")
