"""`python3 KIT [STAGE ...]`: run some or all stages. It needs nothing but Python until a stage starts."""

import argparse
import os
import signal
import sys
import tempfile
import zipfile
from pathlib import Path

from gpu_kit import runner
from gpu_kit.stages import STAGES

KIT = Path(runner.__file__).resolve().parents[1]


def parse() -> argparse.Namespace:
    """Parse and check the command line."""
    parser = argparse.ArgumentParser(prog="python3 gpu-kit", description="Test and measure the trainer on one GPU.")
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)}; default: all")
    parser.add_argument("--out", type=Path, default=Path("gpu-kit.jsonl"), help="the file to append the results to")
    parser.add_argument("--cases", default="*", help="run only the cases that match this shell pattern")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu implies --small")
    parser.add_argument("--small", action="store_true", help="shrink the large models, to try the kit itself")
    parser.add_argument("--stage-seconds", type=float, default=540, help="the time limit of each stage")
    parser.add_argument("--case-seconds", type=float, default=180, help="the time limit of each case")
    arguments = parser.parse_args()
    for stage in arguments.stages:
        if stage not in STAGES:
            parser.error(f"STAGE={stage}: there is no such stage; choose from {', '.join(STAGES)}")
    for name in ("stage", "case"):
        if not 0 < (seconds := getattr(arguments, f"{name}_seconds")) < 86400:
            parser.error(f"--{name}-seconds={seconds:g}: give a positive number of seconds, of less than a day")
    try:
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        arguments.out.open("a").close()
    except OSError as error:
        parser.error(f"--out={arguments.out}: cannot be written ({error.strerror}); name another file")
    return arguments


def unpack_wheels(site: Path) -> None:
    """Put the kit and its wheels ahead of the machine's packages, for this process and its children."""
    for wheel in KIT.glob("wheels/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    sys.path[:0] = [str(KIT), str(site)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(KIT), str(site), os.environ.get("PYTHONPATH")]))


def main() -> int:
    """Run the stages. Return 0 if all cases passed, 1 if one did not, and 2 if no case matched."""
    arguments = parse()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the stage is ended too
    os.environ.update(HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    with tempfile.TemporaryDirectory(prefix="gpu-kit-") as scratch:
        unpack_wheels(Path(scratch, "site"))
        options = runner.Options(
            device=arguments.device,
            small=arguments.small or arguments.device == "cpu",
            cases=arguments.cases,
            stage_seconds=arguments.stage_seconds,
            case_seconds=arguments.case_seconds,
            out=arguments.out.resolve(),
            scratch=Path(scratch),
        )
        lines = [line for name in arguments.stages or STAGES for line in runner.run_stage(name, STAGES[name], options)]
    problems = [line for line in lines if line["status"] != "passed"]
    if not problems and all(line["case"] == runner.START for line in lines):
        print(f"--cases={arguments.cases}: matches no case of these stages; try a wider pattern", file=sys.stderr)
        return 2
    print(f"{len(lines) - len(problems)} of {len(lines)} lines passed. They are in {options.out}")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
