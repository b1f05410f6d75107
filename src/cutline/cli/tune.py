"""The `tune` command."""

from typing import Annotated

from typer import Option

import cutline
from cutline.cli.options import (
    AsJson,
    Data,
    Device,
    FromModel,
    Limit,
    OutputDirectory,
    Overwrite,
    Recipe,
    Resume,
    Settings,
    add_reading_options,
)
from cutline.cli.output import print_json, print_row, print_table
from cutline.cli.train import ImageOnly, InputColumns
from cutline.utils.atomic_io import get_report_path


@add_reading_options
def tune(
    data: Data,
    output: OutputDirectory,
    search: Annotated[
        list[str] | None,
        Option(metavar="KEY=RANGE", help="Search a recipe key: rate=1e-4..1e-2, or layers=1,2,4."),
    ] = None,
    objective: Annotated[
        str, Option(help="Maximize cider, meteor, rouge_l, bleu_4, fact:COLUMN or silhouette.")
    ] = "cider",
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="The labels for the silhouette objective.")
    ] = None,
    clusters: Annotated[
        int, Option(help="The number of clusters for the silhouette, without --by.")
    ] = 10,
    embedding: Annotated[
        str | None,
        Option(help="The silhouette's embedding: summary, mean, bridge-summary or bridge-mean."),
    ] = None,
    trials: Annotated[
        int | None,
        Option(help="The total number of trials. By default 20, or no limit with --minutes."),
    ] = None,
    minutes: Annotated[float | None, Option(help="The time limit, in minutes.")] = None,
    input_columns: InputColumns = None,
    image_only: ImageOnly = False,
    recipe: Recipe = None,
    settings: Settings = None,
    from_model: FromModel = None,
    limit: Limit = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    device: Device = "auto",
    as_json: AsJson = False,
    *,
    reading: cutline.Reading,
) -> None:
    """Search for the hyperparameters that score best on the validation split."""
    result = cutline.tune(
        data,
        output,
        search=search or (),
        objective=objective,
        by=by,
        clusters=clusters,
        embedding=embedding,
        trials=trials,
        minutes=minutes,
        input_columns=input_columns or (),
        image_only=image_only,
        recipe=recipe,
        settings=settings or (),
        from_model=from_model,
        limit=limit,
        resume=resume,
        overwrite=overwrite,
        device=device,
        reading=reading,
    )
    if as_json:
        return print_json(result)
    from cutline.training.config import format_value

    untuned = "" if result.untuned is None else f", from {result.untuned:.3f} untuned"
    print_row(
        f"Best {result.objective} in {len(result.trials)} trials: {result.best.value:.3f}{untuned}."
    )
    print_table([[key, format_value(value)] for key, value in result.best.settings.items()])
    print(f"Recipe: {output / 'recipe.toml'}\nReport: {get_report_path(output)}")
