"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from cutline.data.dataset import Reading

# Typer does not resolve `type` aliases, so these are plain assignments.
Data = Annotated[
    str,
    Argument(metavar="DATA", help="A directory, annotation file, zip or Hugging Face dataset ID."),
]
Inputs = Annotated[list[str], Argument(metavar="INPUT...", help="Images, directories or datasets.")]
Split = Annotated[str | None, Option(help="Use only this split of a dataset.")]

OutputDirectory = Annotated[
    Path, Option("--output", "-o", metavar="DIR", help="The directory to create.")
]
OutputTable = Annotated[
    Path | None,
    Option(
        "--output",
        "-o",
        metavar="FILE",
        help="Write a .jsonl, .json, .csv, .tsv, .xlsx or .parquet file.",
    ),
]
Report = Annotated[Path | None, Option(metavar="FILE", help="Write an HTML report.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Resume = Annotated[bool, Option("--resume", help="Continue an interrupted run.")]
ResumeBatchJob = Annotated[
    bool, Option("--resume", help="Continue an interrupted run even with --overwrite.")
]

Device = Annotated[str, Option(help="The device: auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[
    str, Option(help="The inference precision: int8, float, or auto for int8 on a CPU.")
]
Beams = Annotated[
    int | None,
    Option(help="The beam size; 1 is greedy decoding. By default 3, or 1 for a pretrained model."),
]
UseRay = Annotated[
    bool,
    Option("--ray", help="Run on the running Ray cluster. Inputs may then be s3:// or gs:// URLs."),
]

# caption and serve
NumCaptions = Annotated[int, Option(help="The number of distinct captions for each image.")]
Prefix = Annotated[
    str | None, Option(help="Start each caption with this text, such as a trigger word.")
]
BannedWords = Annotated[
    list[str] | None,
    Option(metavar="WORDS", help="Never write these words or phrases. Commas separate them."),
]
MaxWords = Annotated[
    int | None, Option(help="The most words in a caption. It ends on a whole sentence.")
]
MaxCharacters = Annotated[
    int | None, Option(help="The most characters in a caption. It ends on a whole sentence.")
]

# train, overfit and tune
Recipe = Annotated[
    str | None,
    Option(help="A recipe name or a TOML file. By default 'default', or the --from model's."),
]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a recipe key.")
]
FromModel = Annotated[
    str | None,
    Option("--from", metavar="MODEL", help="Fine-tune this Cutline or transformers model."),
]
Limit = Annotated[int | None, Option(help="Use at most this many training images.")]

# score and evaluate
Facts = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="Measure how often captions state this column's value."),
]
SliceBy = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="Also score each value of this column.")
]
Pairs = Annotated[bool, Option("--pairs", help="Score against each reference separately.")]
Frequencies = Annotated[
    str | None, Option(metavar="DATA", help="Take CIDEr's document frequencies from this dataset.")
]
Similarity = Annotated[bool, Option("--similarity", help="Add SigLIP's image-text similarity.")]
BootstrapSamples = Annotated[
    int, Option(help="The number of bootstrap samples; 0 omits confidence intervals.")
]
BootstrapSeed = Annotated[int, Option(help="The random seed for the bootstrap.")]
ScoreTable = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="Write a table of per-image scores.")
]

# embed and inspect
EmbeddingModel = Annotated[
    str | None,
    Option("--model", "-m", help="A trained model or an encoder. By default, the default encoder."),
]
Embedding = Annotated[
    str | None,
    Option(
        help="summary, mean, bridge-summary or bridge-mean. "
        "By default bridge-mean, or summary for an encoder."
    ),
]

_READING_OPTIONS = {
    "images": Annotated[
        Path | None, Option(metavar="DIR", help="The image directory. By default, the dataset's.")
    ],
    "picture_column": Annotated[
        str | None, Option(metavar="COLUMN", help="The column of image file names, URLs or SKUs.")
    ],
    "caption_column": Annotated[
        str | None, Option(metavar="COLUMN", help="The column of captions.")
    ],
    "sheet": Annotated[str | None, Option(help="The worksheet of a workbook.")],
    "encoding": Annotated[
        str | None, Option(help="The text encoding, such as cp1251. By default, it is detected.")
    ],
    "dataset_config": Annotated[
        str | None, Option(metavar="NAME", help="The config of a Hugging Face dataset.")
    ],
    "data_files": Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="Read only these annotation files of a directory."),
    ],
    "join": Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Add the columns of a table or a COCO instances file."),
    ],
    "pattern": Annotated[
        list[str] | None,
        Option(metavar="REGEX", help="Add a column for each named group that matches a caption."),
    ],
    "allow_outside": Annotated[
        bool, Option("--allow-outside", help="Allow file names outside the image directory.")
    ],
    "allow_private": Annotated[
        bool, Option("--allow-private", help="Allow URLs that resolve to private addresses.")
    ],
}


def add_reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `reading` parameter with an option for each field of `Reading`."""

    @functools.wraps(command)
    def call_with_reading(**arguments: Any) -> None:
        fields = {
            name: value for name in _READING_OPTIONS if (value := arguments.pop(name)) is not None
        }
        command(**arguments, reading=Reading(**fields))

    parameters = dict(inspect.signature(command).parameters)
    placeholder = parameters.pop("reading")
    for name, annotation in _READING_OPTIONS.items():
        parameters[name] = placeholder.replace(name=name, default=None, annotation=annotation)
    call_with_reading.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    call_with_reading.__annotations__ = {
        name: parameter.annotation for name, parameter in parameters.items()
    }
    return call_with_reading
