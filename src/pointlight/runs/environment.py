"""Records what a run was made with: package versions, and the git commit with its uncommitted changes."""

import functools
import itertools
import json
import os
import platform
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import torch

_DIFF_COMMAND = ("diff", "--no-ext-diff", "--no-color", "--src-prefix=a/", "--dst-prefix=b/")
# Only source and config files are recorded. Other files may be large, and hidden ones often hold secrets.
_SOURCE_PATHSPECS = (
    *(f"*.{suffix}" for suffix in ("py", "pyi", "yaml", "yml", "toml", "c", "cpp", "cu", "cuh", "h", "hpp")),
    *("*CMakeLists.txt", "*Makefile", "*requirements*.txt"),
    *(":(exclude,glob)**/.*", ":(exclude,glob)**/.*/**"),
)


def record_environment(directory: Path) -> None:
    """Writes `environment.json` and `git.diff`. Each resume adds `environment_2.json` and so on."""
    suffixes = itertools.chain([""], (f"_{index}" for index in itertools.count(2)))
    suffix = next(suffix for suffix in suffixes if not (directory / f"environment{suffix}.json").exists())
    repositories = []
    for index, repository in enumerate(_find_repositories()):
        diff_path = directory / f"git{'_pointlight' if index else ''}{suffix}.diff"
        diff_path.write_bytes(_make_patch(repository))
        commit = _run_git(repository, "rev-parse", "--verify", "HEAD").decode().strip()
        repositories.append({"path": str(repository), "commit": commit, "diff": diff_path.name})
    environment = {
        "command": sys.argv,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
        "git": repositories,
        "packages": _get_package_versions(),
    }
    (directory / f"environment{suffix}.json").write_text(json.dumps(environment, indent=2) + "\n")


@functools.cache
def _get_package_versions() -> dict[str, str]:
    versions = {}
    for package in reversed(list(metadata.distributions())):
        fields = package.metadata
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        commit = origin.get("vcs_info", {}).get("commit_id")
        versions[str(fields["Name"])] = f"{fields['Version']} ({commit})" if commit else fields["Version"]
    return dict(sorted(versions.items()))


def _run_git(directory: Path, *arguments: str) -> bytes:
    """Returns the command's output, which is empty if it fails, as outside a repository."""
    command = ["git", "--no-optional-locks", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True).stdout


def _find_repositories() -> list[Path]:
    """Returns the repository of the working directory, then pointlight's own checkout."""
    if not shutil.which("git"):
        return []
    directories = [Path.cwd()]
    if "site-packages" not in Path(__file__).parts:
        directories.append(Path(__file__).parent)
    roots = [_run_git(directory, "rev-parse", "--show-toplevel").strip() for directory in directories]
    return [Path(os.fsdecode(root)) for root in dict.fromkeys(roots) if root]


def _make_patch(repository: Path) -> bytes:
    """Returns a patch of the source and config files, with the untracked modules that were imported."""
    imported = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    listing = _run_git(repository, "ls-files", "-z", "--others", "--exclude-standard", "*.py")
    patch = _run_git(repository, *_DIFF_COMMAND, "HEAD", "--", *_SOURCE_PATHSPECS)
    for name in os.fsdecode(listing).split("\0"):
        if str(repository / name) in imported and "site-packages" not in name:
            patch += _run_git(repository, *_DIFF_COMMAND, "--no-index", "--", os.devnull, name)
    return patch
