"""`python -m gpu_kit.build [FOLDER]`: put the kit into one folder that can be copied to another machine."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIMIT_BYTES = 64 << 20
SOURCES = (
    "gpu_kit",
    "launcher",
    "trainer",
    "LICENSE",
    *(f"tests/support/{name}.py" for name in ("tiny", "tiny_vision", "reference")),
)
# What the trainer imports and an ordinary image of PyTorch and transformers lacks.
WHEELS = (
    "annotated-types",
    "einops",
    "fla-core",
    "megatron-core",
    "pydantic",
    "pydantic-core",
    "tensorboardx",
    "typing-extensions",
    "typing-inspection",
)
PLATFORMS = [f"manylinux{name}_x86_64" for name in ("_2_28", "_2_24", "_2_17", "2014")]


def pinned_wheels() -> list[str]:
    """Return the requirement of each wheel, at the version in the lock file."""
    versions = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", (ROOT / "requirements.lock").read_text()))
    return [f"{name}=={versions[name]}" for name in WHEELS]


def copy_sources(folder: Path) -> None:
    """Copy our source, and make the folder one that Python can run."""
    for name in SOURCES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder / name)
    for package in ("tests", "tests/support"):  # empty, because the tests' own need pytest
        (folder / package / "__init__.py").touch()
    shutil.copy(ROOT / "gpu_kit/__main__.py", folder / "__main__.py")
    described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    (folder / "kit.json").write_text(json.dumps({"commit": described.stdout.strip() or "unknown"}) + "\n")


def download_wheels(folder: Path) -> None:
    """Fetch the wheels for Python 3.12 on x86-64, whatever this machine is."""
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12", f"--dest={folder / 'wheels'}"]
    pip = [str(Path(sys.executable).with_name("uv")), "tool", "run", "--quiet", f"--python={sys.executable}", "pip"]
    platforms = [f"--platform={platform}" for platform in PLATFORMS]
    if subprocess.run([*pip, "download", *options, *platforms, *pinned_wheels()]).returncode:
        sys.exit("the kit's wheels could not be downloaded; check that pip can reach a package index")


def checked_size(folder: Path) -> int:
    """Return the bytes in a folder, or exit if they are above the limit."""
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if size >= LIMIT_BYTES:
        sys.exit(
            f"the kit has {size / 2**20:.1f} MiB, and must stay under {LIMIT_BYTES >> 20} MiB; "
            "remove a wheel or a source"
        )
    return size


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpu_kit.build", description="Build the GPU kit.")
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "build/gpu-kit")
    folder = parser.parse_args().folder
    if folder.exists() and not (folder / "kit.json").is_file():
        parser.error(f"{folder}: exists and is not a kit, so it will not be replaced; name a new folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "kit")
        copy_sources(draft)
        download_wheels(draft)
        size = checked_size(draft)
        if folder.exists():
            shutil.rmtree(folder)
        draft.rename(folder)
    print(f"The kit is in {folder} ({size / 2**20:.1f} MiB). Copy the folder, and run `python3 {folder.name}` there.")


if __name__ == "__main__":
    main()
