"""Cluster profiles, which describe a site's machines and how to request them from Slurm."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from launcher.config import duration, overrides
from trainer.config import only
from trainer.core import schema
from trainer.core.schema import Section, optional_section

FORMAT = 1
SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|API_?KEY|ACCESS_KEY)($|_)", re.IGNORECASE)
JOB_VARIABLES = re.compile(r"(LOCAL_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|(RL|SLURM|SBATCH|SRUN)_\w+")
VARIABLE = re.compile(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", re.ASCII)
APPTAINER_IMAGE = re.compile(r"\.sif$|^(oras|library)://")
# With these, the container would not get the job's variables, from which a rank learns its place.
HIDES_VARIABLES = re.compile(r"--(cleanenv|containall|compat)|-[eC]")
MAX_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
# Options of sbatch and srun that cannot be passed through, and what to do instead.
RESERVED = {
    "job-name": "set name",
    "time": "set time",
    "nodes ntasks ntasks-per-node gpus": "set gpus or nodes",
    "gpus-per-node gres": "set cluster.gpus_per_node, cluster.gres or cluster.gpu_option",
    "gpus-per-task gpu-bind ntasks-per-gpu": "every task must see all its node's GPUs, so remove it",
    "cpus-per-task cpus-per-gpu": "set cluster.cpus_per_task",
    "account": "set cluster.account",
    "partition": "set cluster.partition",
    "qos": "set cluster.qos",
    "segment": "set cluster.segment",
    "requeue no-requeue": "set cluster.requeue",
    "signal": "set cluster.signal_seconds",
    "array chdir error output open-mode parsable quiet wait wrap test-only label kill-on-bad-exit": (
        "the launcher depends on its own value of this option, so remove it"
    ),
}
SLURM_ONLY = (
    *("account", "partition", "qos", "gres", "segment", "nodes_per_rack", "requeue", "sbatch", "srun"),
    *("gpu_option", "memory_gib_per_gpu"),
)


def _one_line(text: str) -> str:
    if not text or not text.isprintable():
        hidden = next((f"; remove its {letter!a}" for letter in text if not letter.isprintable()), "")
        raise ValueError(f"must be one line of printable text{hidden}")
    return text


def _utf8(text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("is not UTF-8, which the batch script is written in; remove the bytes that are not")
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
            raise ValueError(f"cluster.env.{name}={value}: is set by the job itself; remove it")
    # The launcher may set this variable later, so a null that removes it must be kept until then.
    return {name: value for name, value in values.items() if value is not None or name == MAX_CONNECTIONS}


def slurm_options(values: Any) -> Any:
    """Normalise Slurm options, given as `{exclude: n1, hold: true}` or as `[--exclude=n1, --hold]`."""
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


def as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else as_list(value)


def _on_the_node(folder: str) -> str:
    if not folder.startswith("/") and not VARIABLE.match(folder):
        raise ValueError("must be a folder on each node; begin it with `/`, or with a variable such as $TMPDIR")
    return folder


def is_cluster_name(value: str) -> bool:
    """Return whether a value of `--clusters` names exactly one of a site's Slurm clusters."""
    return bool(re.fullmatch(r"[\w.-]+", value, re.ASCII)) and value.lower() not in ("all", "true", "false")


Utf8 = Annotated[str, AfterValidator(_utf8)]
Line = Annotated[str, AfterValidator(_one_line)]
Lines = Annotated[list[Line], BeforeValidator(as_list)]
Words = Annotated[list[Line], BeforeValidator(_words)]
Options = Annotated[dict[str, Line | None], BeforeValidator(slurm_options)]


class Container(Section):
    """The container image that the ranks run in."""

    image: Line | None = Field(
        None,
        description="The image to run the ranks in. It must contain bash and the engines. A path may begin with a "
        "`$VARIABLE` of your shell.",
    )
    runtime: Literal["pyxis", "apptainer", "singularity", "edf"] = Field(
        "pyxis",
        description="`pyxis`, `apptainer`, `singularity`, or `edf` for CSCS's Container Engine. The default is "
        "`apptainer` for a `.sif` file, and `edf` for a `.toml` file.",
    )
    options: Words = Field(
        [],
        description="More [options for the runtime](containers.md#options-of-the-runtime), as a list of words or one "
        "line.",
    )
    mounts: Lines = Field(
        [],
        description="Mounts to add to the run's own paths, each `PATH` or `SOURCE:TARGET[:FLAGS]`. The job expands "
        "`$VARIABLES`.",
    )
    unpack: bool = Field(
        True,
        description="Apptainer and Singularity only: unpack the image into `cache_dir`, so that a preempted job can "
        "still save.",
    )

    @property
    def started_by_srun(self) -> bool:
        """Whether a plugin of srun starts the container, and not a command in each rank."""
        return self.runtime in ("pyxis", "edf")

    @model_validator(mode="before")
    @classmethod
    def _runtime_from_image(cls, values: Any) -> Any:
        if isinstance(values, dict) and APPTAINER_IMAGE.search(str(values.get("image"))):
            return {"runtime": "apptainer"} | values
        if isinstance(values, dict) and str(values.get("image")).endswith(".toml"):
            return {"runtime": "edf"} | values
        return values


class Rates(Section):
    """The speeds that one GPU reaches in practice, for the time estimate. Each defaults to that of its generation."""

    matmul_tflops: PositiveFloat | None = Field(
        None,
        description="The bfloat16 TFLOP/s of a GPU's large matrix products. Like the other rates, it is for the "
        "[time estimate](planning.md#rates), and its default follows from `cluster.compute_capability`.",
    )
    memory_gb_per_second: PositiveFloat | None = Field(None, description="The bandwidth of a GPU's memory.")
    nvlink_gb_per_second: PositiveFloat | None = Field(
        None, description="What a GPU sends per second within an NVLink domain."
    )
    network_gb_per_second: PositiveFloat | None = Field(
        None, description="What a GPU sends per second to other NVLink domains."
    )
    host_gb_per_second: PositiveFloat | None = Field(
        None, description="What a GPU copies per second to or from host memory, while the node's other GPUs do too."
    )
    slowdown: PositiveFloat | None = Field(
        None,
        description="How many times as long a step takes as those rates imply. Default: 1.7 on GPUs, which was "
        "[fitted to published speeds](planning.md#comparison-with-published-speeds), and 1 on CPU.",
    )


class Profile(Section):
    """The `cluster` section of the settings."""

    version: Annotated[int, only(FORMAT, "this profile was written for another release of slurm-rl")] = Field(
        FORMAT, description="The format of the profile."
    )
    lineage: list[str] = Field([], description="Set by the launcher: the profiles that were read, the base first.")
    scheduler: Literal["slurm", "local"] = Field("slurm", description="`slurm`, or `local` to run on this machine.")
    device: Literal["cuda", "cpu", "auto"] = Field(
        "cuda", description="`cuda` or `cpu`. With the `local` scheduler, `auto` uses GPUs if there are any."
    )
    arch: Literal["x86_64", "aarch64"] | None = Field(
        None, description="The nodes' CPU architecture: `x86_64` or `aarch64`."
    )
    gpus_per_node: PositiveInt | None = Field(
        None, description="GPUs per node. A full node has a rank for each, except for those that services take."
    )
    gres: Line | None = Field("gpu", description="Slurm's name for the GPUs, such as `gpu:h100`; null if it has none.")
    gpu_option: Literal["gres", "gpus-per-node"] = Field(
        "gres", description="The sbatch option that asks for the GPUs: `gres` or `gpus-per-node`."
    )
    cpus_per_task: PositiveInt | None = Field(None, description="CPUs per rank. Default: the rank's share of the node.")
    memory_gib_per_gpu: PositiveInt | None = Field(
        None, description="The host memory to ask for with each GPU. Default: the GPU's share of the node."
    )
    cpus_per_node: PositiveInt | None = Field(
        None, description="CPUs per node. Used to size a job on part of a node if sinfo cannot tell."
    )
    memory_gib_per_node: PositiveInt | None = Field(
        None, description="Memory per node. Used to size a job on part of a node if sinfo cannot tell."
    )
    gpu_memory_gib: PositiveFloat | None = Field(
        None, description="The memory of one GPU, for the estimates of `plan` and `submit`."
    )
    compute_capability: PositiveFloat | None = Field(
        None,
        description="The GPUs' generation: 9.0 for Hopper, 10.0 for Blackwell. Default: older than Blackwell.",
    )
    rates: Rates = optional_section(Rates)
    nodes_per_rack: PositiveInt | None = Field(None, description="Nodes in one NVLink domain.")
    segment: NonNegativeInt | None = Field(
        None,
        description="Slurm's `--segment`: how many nodes are kept together in one rack. "
        "Default: [chosen for the job](clusters.md#racks). 0 omits the option.",
    )
    account: Line | None = Field(None, description="The Slurm account. Default: the site's.")
    partition: Line | None = Field(None, description="The Slurm partition. Default: the site's.")
    qos: Line | None = Field(None, description="The Slurm QOS. Default: the site's.")
    time: Annotated[str, AfterValidator(duration.checked)] | None = Field(
        None, description="The `time` of a run that gives none."
    )
    runs_dir: Line | None = Field(
        None, description="The `runs_dir` of a run that gives none. It may use `$VARIABLES` of your shell."
    )
    requeue: bool = Field(
        True, description="Set it to false if the site rejects `--requeue`. Each retry is then a new job."
    )
    signal_seconds: int = Field(
        120,
        ge=1,
        le=65535,
        description="How long before the time limit the ranks are [asked to save and stop](runs.md#how-a-run-stops). "
        "At most a fifth of the limit is used.",
    )
    sbatch: Options = Field(
        {}, description="More sbatch options. `true` gives a flag without a value, and `false` removes an option."
    )
    srun: Options = Field({}, description="More srun options.")
    modules: Words = Field([], description="Modules to load with `module load` before the ranks start.")
    setup: Annotated[list[Utf8], BeforeValidator(as_list)] = Field(
        [], description="Shell lines to run before the ranks start."
    )
    python: Line | None = Field(
        None, description="The Python that the ranks use. Default: the launcher's, or `python3` in an image."
    )
    container: Container = optional_section(Container)
    wrapper: Words = Field([], description="A command to start each rank under, as a list of words or one line.")
    env: Annotated[dict[str, Utf8 | None], AfterValidator(_variables)] = Field(
        {}, description="Environment variables for the ranks, as literal text. null removes one."
    )
    offline: bool = Field(
        False, description="Set it to true if the nodes cannot reach the hub. Run `fetch` before you submit."
    )
    cache_dir: Annotated[Line, AfterValidator(_on_the_node)] = Field(
        "/tmp", description="A node-local folder for compile caches and unpacked images."
    )
    template: Line | None = Field(None, description="A Jinja file that extends `job.sbatch.j2`.")

    @property
    def name(self) -> str:
        return self.lineage[-1] if self.lineage else "custom"

    @property
    def slurm_cluster(self) -> str | None:
        """The Slurm cluster that the job is sent to, or None for the login node's own."""
        name = self.sbatch.get("clusters")
        return name if name and is_cluster_name(name) else None

    @property
    def one_thread_option(self) -> tuple[str, str] | None:
        """The option of sbatch or srun, if any, with which the ranks use only one thread of each core."""
        given = self.sbatch | self.srun
        options = (("hint", "nomultithread"), ("threads-per-core", "1"))
        return next((option for option in options if given.get(option[0]) == option[1]), None)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        container = self.container
        if not container.image and (given := container.model_dump(exclude_defaults=True)):
            key, value = given.popitem()
            raise ValueError(f"cluster.container.{key}={value}: there is no image; set cluster.container.image")
        if container.started_by_srun and not container.unpack:
            raise ValueError(
                "cluster.container.unpack=false: applies only to cluster.container.runtime=apptainer or singularity; "
                "remove it"
            )
        self._check_container_options()
        self._check_request()
        if self.offline and (value := self.env.get("HF_HUB_OFFLINE", "1")) != "1":
            raise ValueError(
                f"cluster.env.HF_HUB_OFFLINE={value}: cluster.offline=true sets it to 1; remove one of the two"
            )
        if self.scheduler == "local":
            for key, value in self.model_dump(include=set(SLURM_ONLY), exclude_defaults=True).items():
                raise ValueError(
                    f"cluster.{key}={value}: cluster={self.name} uses no Slurm; remove this setting, or choose a "
                    "Slurm cluster"
                )
            if container.image and container.started_by_srun:
                raise ValueError(
                    f"cluster.container.runtime={container.runtime}: needs Slurm; use apptainer, or another cluster"
                )
        elif self.device == "auto":
            raise ValueError("cluster.device=auto: a Slurm job must know which device to request; choose cuda or cpu")
        elif self.gpus_per_node is None:
            raise ValueError("cluster.gpus_per_node: is required; set it, or add `extends: h100` to the profile")
        return self

    def _check_container_options(self) -> None:
        container = self.container
        for index, word in enumerate(container.options):
            name, problem = word.partition("=")[0], ""
            if name in ("--container-image", "--container-mounts", "--environment") and container.runtime == "edf":
                problem = "is decided by the EDF; set cluster.container.image or cluster.container.mounts"
            elif name in ("--container-image", "--container-mounts"):
                problem = "would replace the launcher's own; set cluster.container.image or cluster.container.mounts"
            elif word == "--" or (not word.startswith("--" if container.started_by_srun else "-") and not index):
                problem = "is not an option; write it as --NAME or --NAME=VALUE"
            elif not container.started_by_srun and HIDES_VARIABLES.fullmatch(name):
                problem = "would hide the job's variables from the ranks; remove it"
            if problem:
                raise ValueError(f"cluster.container.options={word}: {problem}")

    def _check_request(self) -> None:
        if (name := self.sbatch.get("clusters")) not in (None, "false") and not self.slurm_cluster:
            raise ValueError(f"cluster.sbatch.clusters={name}: a run is sized for one Slurm cluster; give one name")
        if name := self.srun.get("clusters"):
            raise ValueError(f"cluster.srun.clusters={name}: a step runs where its job is; set cluster.sbatch.clusters")
        if self.gpu_option != "gres" and (self.gres or "").partition(":")[0] != "gpu":
            raise ValueError(
                f"cluster.gpu_option={self.gpu_option}: cannot ask for cluster.gres={self.gres or 'null'}; set "
                "cluster.gres to gpu or gpu:TYPE, or cluster.gpu_option to gres"
            )
        for option in ("mem", "mem-per-cpu", "mem-per-gpu") if self.memory_gib_per_gpu else ():
            if (value := self.sbatch.get(option)) and (option == "mem" or value != "false"):
                raise ValueError(
                    f"cluster.sbatch.{option}={value}: cluster.memory_gib_per_gpu={self.memory_gib_per_gpu} also "
                    "decides the job's memory; set one of the two to null"
                )


def validate(values: overrides.Layer) -> Profile:
    return schema.validate(Profile, values, "cluster.")
