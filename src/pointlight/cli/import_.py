"""Convert a Pointcept checkpoint: `pointlight import FILE [--version RELEASE] --out CKPT [key=value ...]`.

The result serves `eval`, `predict` and `weights=`. The network's shape is read from the weights. Its input
and classes are those of `experiment=NAME`, by default the one for the data set with as many classes; change
what the run did differently with overrides such as `data.grid_size=0.05` or `model.patch_size=256`.
"""

import argparse
from pathlib import Path

_VERSION_HELP = (
    "for a PT-v3m1, or a SpUNet that reads colors, the Pointcept release that trained it: 1.5.1 for the "
    "published PTv3 checkpoints, 1.7 for a run of today's Pointcept"
)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="pointlight import", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "file", metavar="FILE", type=Path, help="a PTv3, Sonata, Concerto, Utonia, LitePT, PPT or SpUNet"
    )
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[])
    parser.add_argument("--version", metavar="RELEASE", help=_VERSION_HELP)
    parser.add_argument("--head", metavar="FILE", type=Path, help="a released linear probe for the encoder")
    parser.add_argument("--dataset", metavar="NAME", help="for a PPT: scannet, s3dis or structured3d")
    parser.add_argument("--out", metavar="CKPT", type=Path, help="default: FILE's name with .ckpt, here")
    args = parser.parse_intermixed_args(argv)
    output_path = (args.out or Path(f"{args.file.stem}.ckpt")).expanduser()

    from pointlight.runs.pointcept_import import import_pointcept_checkpoint  # loads Lightning

    options = {"head_path": args.head, "dataset": args.dataset}
    print(import_pointcept_checkpoint(args.file, args.version, args.overrides, output_path, **options))
