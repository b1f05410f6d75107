import csv
import json
import shutil
from collections import Counter
from xml.etree import ElementTree

import pytest
from sklearn.metrics import silhouette_score
from support import open_browser_page, run_cli, write_jsonl

import cutline

MARKUP = '</script><img src=x onerror="document.title=1">\x01'


def test_default_split_is_the_models_validation_split(run, deck, tmp_path):
    output = tmp_path / "out"
    arguments = ("inspect", deck, "-m", run.model, "-o", output, "--by", "type", "--by", "hp")
    result = json.loads(run_cli(*arguments, "--json").stdout)
    assert (result["split"], result["pictures"]) == ("validation", run.pictures["validation"])

    embeddings = cutline.embed(deck, run.model, split="validation")
    types = {sample.name: sample.columns["type"] for sample in cutline.read_dataset(deck).items}
    labels = [types[name] for name in embeddings.file_names]
    expected = silhouette_score(embeddings.vectors, labels, metric="cosine")
    assert result["silhouette_by"]["type"] == pytest.approx(expected, abs=1e-5)
    [inspection] = result["models"]
    assert (inspection["trained_pictures"], list(inspection["trained_columns"])) == (0, ["type"])
    assert list(inspection["kinds"]) == ["summary", "mean", "bridge-summary", "bridge-mean"]

    with (output / "clusters.csv").open() as file:
        sizes = Counter(int(row["cluster"]) for row in csv.DictReader(file))
    assert sizes == dict(enumerate(entry["pictures"] for entry in inspection["found"]["clusters"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "colour"}, "no column 'colour'"),
        ({"embedding": "bridge-mean"}, "embedding='bridge-mean'. Choose from: summary, mean"),
        ({"clusters": 1}, "^clusters must be from 2 to 200, not 1"),
        ({"clusters": 199}, "150 images are too few or too similar for 199 clusters"),
        ({"split": "test"}, "no 'test' split"),
        ({"like": "nothing.jpg"}, "nothing.jpg: the file is missing"),
    ],
)
def test_invalid_argument_writes_nothing(deck, tiny_encoder, tmp_path, options, message):
    with pytest.raises(cutline.CutlineError, match=message):
        cutline.inspect(deck, tmp_path / "out", model=tiny_encoder, **options)
    assert not list(tmp_path.iterdir())


def test_report_works_offline_and_escapes_markup(model, tiny_encoder, deck, tmp_path):
    shutil.copytree(deck, data := tmp_path / "data", ignore=shutil.ignore_patterns("*.csv"))
    rows = [
        {"file_name": sample.name, "caption": MARKUP, "../kind": MARKUP + sample.columns["type"]}
        for sample in cutline.read_dataset(deck).items
    ]
    write_jsonl(data / "metadata.jsonl", rows)
    cutline.load_picture(data / "card-007.jpg").save(query := tmp_path / "query.png")
    output, options = tmp_path / "out", {"split": "all", "by": "../kind", "clusters": 4}
    result = cutline.inspect(data, output, model=model, against=tiny_encoder, like=query, **options)
    assert result.models[1].neighbours[str(query)][0].file_name == "card-007.jpg"
    trained_count = result.models[0].trained_pictures
    assert result.summary[-1].endswith(f"was trained on {trained_count} of these images.")
    assert len([ElementTree.parse(plot) for plot in (output / "plots").iterdir()]) == 6

    with open_browser_page((output / "report.html").as_uri()) as page:
        point = page.locator(".points circle").last
        point.dispatch_event("mouseover")
        assert page.locator("#tooltip span").text_content().startswith(MARKUP[:-1])
        assert page.locator("#tooltip img").evaluate(
            "image => image.decode().then(() => image.naturalWidth)"
        )
        point.dispatch_event("click")
        assert page.locator("#neighbors .thumbnail").count() == 2 * 7
        page.keyboard.press("Escape")
        assert page.locator("h2").first.text_content() == "Clusters"
        (thumbnail := page.locator(".cluster .thumbnail").last).scroll_into_view_if_needed()
        bounds = thumbnail.bounding_box()
        thumbnail.click()
        assert thumbnail.bounding_box() == bounds
        assert 0 < page.locator("#neighbors").bounding_box()["y"] < page.viewport_size["height"]
        page.click("#close-neighbors")
        page.select_option("#coloring", "../kind")
        fills = page.locator("[data-panel='0'] .points circle").evaluate_all(
            "points => points.map(point => point.getAttribute('fill'))"
        )
        fill_value_pairs = set(zip(fills, (row["../kind"] for row in rows), strict=True))
        assert len(fill_value_pairs) == len(set(fills)) == 5
        page.locator(".attention span").first.hover()
        assert page.locator(".attention rect[fill-opacity='0.65']").count() >= 1
        light_background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.emulate_media(color_scheme="dark")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light_background
        assert page.title().startswith("Inspecting")
