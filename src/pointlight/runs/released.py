"""Released models by name. Each is downloaded from the Hugging Face hub and imported once, into the cache."""

import hashlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from hydra.core.global_hydra import GlobalHydra

from pointlight.errors import InputError


class Repository(NamedTuple):
    """A hub repository at one commit, and the license of its weights."""

    name: str
    revision: str
    license: str


class ReleasedModel(NamedTuple):
    """The files of a model, with the Pointcept release that trained it where that matters."""

    repository: Repository
    file: str
    head_file: str | None = None
    version: str | None = None


_NON_COMMERCIAL = "CC BY-NC 4.0 (non-commercial use only)"
_PTV3 = Repository("Pointcept/PointTransformerV3", "5e25cfaf759289b03db1f90f143b3dc5172929d3", "MIT")
_SONATA = Repository("facebook/sonata", "df99897472c09f91ba9288da0a034aacffc0b010", _NON_COMMERCIAL)
_CONCERTO = Repository("Pointcept/Concerto", "efc130718a564eba0ce4899318f3c20b19d9c752", _NON_COMMERCIAL)
_UTONIA = Repository("Pointcept/Utonia", "9457f025e36c7001ee962a542f0d27a5b600e1e7", _NON_COMMERCIAL)
_LITEPT = Repository(
    "prs-eth/LitePT", "a8e76e92efbb2061639f5c683968bc5d248ee002", "not stated by the authors"
)

RELEASED_MODELS = {
    "ptv3-scannet": ReleasedModel(
        _PTV3, "scannet-semseg-pt-v3m1-0-base/model/model_best.pth", version="1.5.1"
    ),
    "sonata": ReleasedModel(_SONATA, "sonata.pth"),
    "sonata-small": ReleasedModel(_SONATA, "sonata_small.pth"),
    "sonata-scannet": ReleasedModel(_SONATA, "sonata.pth", "sonata_linear_prob_head_sc.pth"),
    "concerto": ReleasedModel(_CONCERTO, "concerto_base.pth"),
    "concerto-large": ReleasedModel(_CONCERTO, "concerto_large.pth"),
    "concerto-large-scannet": ReleasedModel(
        _CONCERTO, "concerto_large.pth", "concerto_large_linear_prob_head_sc.pth"
    ),
    "utonia": ReleasedModel(_UTONIA, "utonia.pth"),
    "utonia-small": ReleasedModel(_UTONIA, "utonia_small.pth"),
    "utonia-tiny": ReleasedModel(_UTONIA, "utonia_tiny.pth"),
    "utonia-scannet": ReleasedModel(_UTONIA, "utonia.pth", "utonia_linear_prob_head_sc.pth"),
    "litept-scannet": ReleasedModel(_LITEPT, "scannet-semseg-litept-small-v1m1/model/model_best.pth"),
    "litept-nuscenes": ReleasedModel(_LITEPT, "nuscenes-semseg-litept-small-v1m1/model/model_best.pth"),
}


def is_released_name(source: str | Path) -> bool:
    """Returns whether `source` names a released model. A checkpoint or run directory of that name wins."""
    path = Path(source)
    return str(source) in RELEASED_MODELS and not (path.is_file() or (path / "checkpoints").is_dir())


def resolve_released_model(source: str | Path) -> Path:
    """Returns the cached checkpoint of the released model that `source` names, or else `source` as a path."""
    if not is_released_name(source):
        return Path(source)

    # These import Lightning, and the second imports this module through `runs.config`.
    from pointlight.data.conversion import get_cache_directory
    from pointlight.runs.pointcept_import import import_pointcept_checkpoint

    model = RELEASED_MODELS[str(source)]
    path = get_cache_directory("released", Path("/")) / f"{source}-{model.repository.revision[:8]}.ckpt"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # other ranks and trials wait for the first
        if not path.exists():
            weights_path = _download_file(model.repository, model.file)
            head_path = _download_file(model.repository, model.head_file) if model.head_file else None
            with _suspend_hydra():
                import_pointcept_checkpoint(weights_path, model.version, [], path, head_path=head_path)
    return path


@contextmanager
def _suspend_hydra() -> Iterator[None]:
    """Allows a config to be composed within a running Hydra job."""
    running_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = running_hydra


def _download_file(repository: Repository, file: str) -> Path:
    """Prints the file's size and license, downloads it unless the hub's cache has it, and verifies it."""
    import huggingface_hub as hub

    description = f"{file} from huggingface.co/{repository.name}"
    try:
        metadata = hub.get_hf_file_metadata(
            hub.hf_hub_url(repository.name, file, revision=repository.revision)
        )
        size = (metadata.size or 0) / 1e6
        print(f"Downloading {description}: {size:,.1f} MB. License: {repository.license}", file=sys.stderr)
        path = Path(hub.hf_hub_download(repository.name, file, revision=repository.revision))
    except Exception as error:  # the transport's error types differ between releases of huggingface_hub
        raise InputError(
            f"could not download {description}: {error}\n"
            "Download it by other means, and convert it with `pointlight import`"
        ) from error
    if re.fullmatch(r"[0-9a-f]{64}", metadata.etag or ""):  # the ETag of a large file is its SHA-256
        with path.open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() != metadata.etag:
                raise InputError(f"{path.resolve()} does not match the hub's checksum; delete it and retry")
    return path
