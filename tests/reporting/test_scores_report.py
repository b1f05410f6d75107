from dataclasses import replace

from support import open_browser_page, write_jsonl, write_random_image

import cutline
from cutline.evaluation.report import render_scores_report


def test_caption_has_most_of_the_width_and_rows_sort_by_any_metric(tmp_path):
    captions = {"a.jpg": "a red fox in a field", "b.jpg": "a grey cat on a chair"}
    paths = {name: write_random_image(tmp_path / name) for name in captions}
    rows = [
        {"file_name": name, "caption": text, "pet": text.split()[2]}
        for name, text in captions.items()
    ]
    write_jsonl(tmp_path / "metadata.jsonl", rows)
    result = cutline.score(captions | {"b.jpg": "a dog"}, tmp_path, facts=["pet"])
    result = replace(result, input_columns=["pet"], input_facts=["pet"])
    (report := tmp_path / "report.html").write_text(render_scores_report(result, paths), "utf-8")
    with open_browser_page(report.as_uri()) as page:
        assert page.get_by_text("fact:pet (input)").is_visible()
        caption = page.locator("#per-image .caption > div:has(b)").first
        for width in (1280, 375):
            page.set_viewport_size({"width": width, "height": 700})
            assert caption.bounding_box()["width"] > 0.6 * width
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert caption.inner_text().startswith("a dog")
        page.get_by_role("button", name="cider").click()
        assert caption.inner_text().startswith("a red fox")
