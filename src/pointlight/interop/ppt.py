"""Reduces a checkpoint of Point Prompt Training (Pointcept's `PPT-v1m1`) to one of its data sets."""

import re

from torch import Tensor

from pointlight.errors import InputError

# The published recipe's data sets, in the order of each norm's copies, with their classes' embedding rows.
_EMBEDDING_ROWS = {
    "scannet": [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 15, 20, 22, 24, 25, 27, 34],
    "s3dis": [0, 1, 4, 5, 6, 7, 8, 10, 19, 29, 30, 31, 32],
    "structured3d": [*range(9), 11, *range(13, 22), 23, 25, 26, 33, 34, 35],
}
_EMBEDDING_COUNT = 36
# A plain pooling layer's norm is also named `down.norm.0`.
_NORM_COPY_KEY = re.compile(r"(?P<norm>.+(?<!\.down))\.norm\.(?P<index>\d+)\.(?P<tensor>\w+)")


def select_ppt_dataset(state: dict[str, Tensor], dataset: str | None) -> dict[str, Tensor]:
    """Returns `state` with only the norms and class embeddings of `dataset`, if it is a PPT's."""
    if "embedding_table.weight" not in state:
        if dataset is not None:
            raise InputError(f"dataset={dataset} has no effect: these are not the weights of a PPT")
        return state
    class_count = len(state.get("class_embedding", ()))
    if len(state["embedding_table.weight"]) != len(_EMBEDDING_ROWS) or class_count != _EMBEDDING_COUNT:
        raise InputError(
            "only a PPT-v1m1 with the published classes of ScanNet, S3DIS and Structured3D is supported"
        )
    if dataset not in _EMBEDDING_ROWS:
        raise InputError(
            f"these are the weights of a PPT: dataset must be one of {list(_EMBEDDING_ROWS)}, not {dataset}"
        )
    selected_index = list(_EMBEDDING_ROWS).index(dataset)
    selected = {}
    for key, value in state.items():
        if not (match := _NORM_COPY_KEY.fullmatch(key)):
            selected[key] = value
        elif int(match["index"]) == selected_index:
            selected[f"{match['norm']}.{match['tensor']}"] = value
    del selected["embedding_table.weight"]  # only adaptive norms read it, and their keys are refused later
    selected["class_embedding"] = state["class_embedding"][_EMBEDDING_ROWS[dataset]]
    return selected
