"""Each format that other tools write gives the same images and captions."""

import base64
import gzip
import json
import random

import pandas
import pytest
from dataset_files import (
    build_parquet,
    build_tar,
    embed_images,
    format_jsonl,
    read_by_content,
    write_files,
)

from cutline import CutlineError, Reading, read_dataset
from cutline.data.cells import parse_string_list

DOG, CAT = "A wet dog runs home.", "A grey cat is asleep."
EXPECTED = {"a1.jpg": DOG, "b2.jpg": CAT}
PAIRS = list(EXPECTED.items())
ROWS = [{"image": name, "caption": caption} for name, caption in PAIRS]
FRAME = pandas.DataFrame(ROWS)


def format_lines(template, header=""):
    return header + "".join(
        template.format(name=name, stem=name[:2], caption=caption) + "\n" for name, caption in PAIRS
    )


def build_rows(build_row):
    return [build_row(name, caption) for name, caption in PAIRS]


def build_task(name, caption):
    def build_annotation(text, **fields):
        result = {"type": "textarea", "from_name": "words", "value": {"text": [text]}}
        return {"result": [result], **fields}

    return {
        "data": {"ocr": f"/data/upload/7/0a1b2c3d-{name}"},
        "annotations": [build_annotation("skipped", was_cancelled=True), build_annotation(caption)],
        "predictions": [build_annotation("from a model")],
    }


def build_messages(name, caption):
    request = [{"type": "text", "text": "Describe."}, {"image_url": {"url": name}}]
    roles = {"system": "Be brief.", "user": request, "assistant": caption}
    return {"messages": [{"role": role, "content": content} for role, content in roles.items()]}


FILES = {
    "key-and-caption.txt": format_lines("{stem}\t {caption}"),
    "caption-first.tsv": format_lines("{caption}\t{name}"),
    "caption-first.csv": format_lines("{caption},{name}"),
    "three-columns.csv": format_lines("7,{name},{caption}"),
    "spaced.txt": format_lines("{name} {caption}"),
    "tokens.tsv": format_lines("{name}#0\t{caption}"),
    "language-tag.txt": format_lines("{name}#zhc#0 {caption}"),
    "stem-tokens.txt": format_lines("{stem}#enc#0 {caption}"),
    "tokens-with-header.csv": format_lines("{name}#0,{caption}", "image,caption\n"),
    "results.csv": f"image_name| comment_number| comment\na1.jpg| 0| {DOG}\nb2.jpg| 4   {CAT}\n",
    "prompt.csv": format_lines("{name},Describe the photo.,{caption}", "image,prompt,output\n"),
    "prefixed.csv": format_lines("{name},{caption},blip", "path,blip_caption,caption_model\n"),
    "repeated-name.csv": format_lines("{name},,{caption}", "image,caption,caption.1\n"),
    "rows.jsonl.gz": gzip.compress(format_jsonl(*ROWS).encode()),
    "lines.json": format_jsonl(*ROWS),
    "lines.txt": format_jsonl(*ROWS),
    "array.jsonl": json.dumps(ROWS, indent=1),
    "wrapped.json": {"version": 2, "licenses": [{"name": "x"}], "data": ROWS},
    "under-images.json": {"images": ROWS},
    "under-annotations.json": {"annotations": ROWS},
    "pairs.json": PAIRS,
    "by-stem.json": {name[:2]: [caption] for name, caption in PAIRS},
    "by-foreign-stem.json": {f"E:\\set\\{name[:2]}": {"caption": text} for name, text in PAIRS},
    "toolkit.json": {name[:2]: [{"image_id": name[:2], "caption": text}] for name, text in PAIRS},
    "by-id.json": dict(enumerate(ROWS)),
    "by-column.json": FRAME.to_dict("list"),
    **{
        f"{name}.json": FRAME.to_json(orient=name)
        for name in ("columns", "split", "table", "index")
    },
    "nested.json": build_rows(lambda name, text: {"image": {"path": name}, "meta": {"text": text}}),
    "sentences.json": build_rows(
        lambda name, text: {"filename": name, "sentences": [{"raw": text, "tokens": text.split()}]}
    ),
    "struct.parquet": build_parquet(
        image=embed_images("a1.jpg b2.jpg"),
        mask=embed_images("x.png y.png"),
        sentences=[{"raw": [DOG], "id": [1]}, {"raw": [CAT], "id": [2]}],
    ),
    "data-url.json": build_rows(
        lambda name, text: {
            "image": f"data:image/png;base64,{base64.b64encode(name.encode()).decode()}",
            "text": text,
        }
    ),
    "openai.jsonl": format_jsonl(*build_rows(build_messages)),
    "chat-in-a-cell.csv": pandas.DataFrame(build_rows(build_messages)).to_csv(index=False),
    "sharegpt.json": build_rows(
        lambda name, text: {
            "images": [name],
            "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": text}],
        }
    ),
    "tasks.json": build_rows(build_task),
    "tasks-min.json": build_rows(
        lambda name, text: {
            "captioning": f"/data/local-files/?d=my%20set/{name}",
            "id": 1,
            "words": {"text": [text]},
            "annotator": 1,
            "annotation_id": 2,
        }
    ),
    "flagged.csv": format_lines("{name},{caption},False\n{name},asdf,True", "image,text,is_spam\n"),
    "status.csv": format_lines("{name},{caption},1\n{name},asdf,Rejected", "image,text,status\n"),
    "roles.tar": build_tar(
        files={f"{name[:2]}.input.jpg": name for name in EXPECTED}
        | {f"{name[:2]}.{role}": "x" for name in EXPECTED for role in ("mask.png", "input.txt")}
        | {f"{name[:2]}.target.txt": caption for name, caption in PAIRS}
    ),
    "dotted.tar": build_tar(
        files={"v1.2.jpg": "a1.jpg", "v1.2.txt": DOG, "v1.3.jpg": "b2.jpg", "v1.3.jpg.txt": CAT}
    ),
    "packed.tar": build_tar("a1.jpg b2.jpg", {"rows.csv": FRAME.to_csv(index=False)}),
}


@pytest.mark.parametrize("name", FILES)
def test_file_is_read_by_name_and_by_discovery(tmp_path, name):
    images = {} if name.endswith(".tar") else {f"img/{key}": key for key in EXPECTED}
    write_files(tmp_path, files={name: FILES[name]} | images)
    assert read_by_content(tmp_path / name) == EXPECTED
    assert read_by_content(tmp_path) == EXPECTED


@pytest.mark.parametrize(
    "wrap", [list, tuple, json.dumps, lambda texts: pandas.array(texts).to_numpy()]
)
def test_list_in_a_cell(tmp_path, wrap):
    captions = ['It\'s a "big" dog, wet', "Un café [noir]", "x " * 60 + "\\"]
    pandas.DataFrame({"image": ["a.jpg"], "caption": [wrap(captions)]}).to_csv(tmp_path / "t.csv")
    assert read_dataset(tmp_path / "t.csv").items[0].captions == tuple(captions)


def test_saved_list_round_trips():
    rng, characters = random.Random(0), "a '\"\\/,[]\n\0\x7fé猫🐕\U000e0001"
    for _ in range(500):
        texts = [
            "".join(rng.choices(characters, k=rng.randrange(6))) for _ in range(rng.randrange(4))
        ]
        assert parse_string_list(repr(texts)) == parse_string_list(json.dumps(texts)) == texts


@pytest.mark.parametrize(
    "text", ["[Untitled]", "['Rain'] by Ito", '("Rain")', "[1, 2]", '{"a": "b"}']
)
def test_bracketed_text_is_not_a_list(text):
    assert parse_string_list(text) is None


@pytest.mark.parametrize(
    "row",
    [
        {"photos": "a.jpg|b, c.jpg"},
        {"Bilder": "a.jpg; b, c.jpg;"},
        {"image": ["a.jpg", "b, c.jpg"]},
        {"image": "['a.jpg', 'b, c.jpg']"},
        {"sku": "X", "photo 1": "a.jpg", "photo 2": "b, c.jpg", "photo 3": ""},
    ],
    ids=str,
)
def test_several_images_in_a_row_share_its_location(tmp_path, row):
    write_files(tmp_path, ["a.jpg", "b, c.jpg"], {"t.json": [row | {"caption": DOG}]})
    assert read_by_content(tmp_path) == {"a.jpg": DOG, "b, c.jpg": DOG}
    assert len({sample.source_location for sample in read_dataset(tmp_path).items}) == 1


def test_url_keeps_its_commas(tmp_path):
    urls = ["https://cdn.example/w_9,h_9/a.jpg,b", "https://cdn.example/c"]
    write_files(tmp_path, files={"t.json": [{"images": ", ".join(urls), "caption": DOG}]})
    assert [sample.url for sample in read_dataset(tmp_path).items] == urls


@pytest.mark.parametrize("separator", "\t|,")
@pytest.mark.parametrize("suffix", [".jpg", ""])
def test_quotation_marks_in_an_unquoted_table_hide_no_row(tmp_path, separator, suffix):
    captions = ['"Exit is on a sign', DOG, 'A pipe of 3"']
    lines = [f"k{index}{suffix}{separator}{text}\n" for index, text in enumerate(captions)]
    write_files(
        tmp_path, "k0.jpg k1.jpg k2.jpg", {"t.csv": f"image{separator}text\n" + "".join(lines)}
    )
    assert list(read_by_content(tmp_path).values()) == captions


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        (format_lines("{name},Describe it.,{caption}", "image,prompt,llava\n"), "prompt, llava"),
        (format_lines("{name},Describe it.,{caption}", "image,text,llava\n"), "text, llava"),
        (
            format_lines("{name},Un chien,{caption}", "f,caption_fr,caption_en\n"),
            "caption_fr, caption_en",
        ),
        (format_lines("{name},What is {stem}?,{caption}", "image,text,vlm\n"), "text, vlm"),
        (format_lines("{name},Un chien,{caption}"), "column 2, column 3"),
    ],
)
def test_two_plausible_caption_columns_are_an_error(tmp_path, content, columns):
    write_files(tmp_path, "a1.jpg b2.jpg", {"t.csv": content})
    with pytest.raises(CutlineError, match=f"Choose from {columns} with caption_column"):
        read_dataset(tmp_path)
    assert read_by_content(tmp_path, caption_column=columns.split(", ")[1]) == EXPECTED


def test_captions_by_language_need_a_column(tmp_path):
    rows = build_rows(lambda name, text: {"image": name, "caption": {"fr": "Un chat", "en": text}})
    write_files(tmp_path, "a1.jpg b2.jpg", {"t.jsonl": format_jsonl(*rows)})
    with pytest.raises(CutlineError, match=r"caption\.fr, caption\.en with caption_column"):
        read_dataset(tmp_path)
    assert read_by_content(tmp_path, caption_column="caption.en") == EXPECTED


def test_textcaps_gives_each_reference_once(tmp_path):
    row = {"image_id": "a1", "image_name": "a1", "image_path": "train/a1.jpg", "set_name": "val"}
    row |= {"flickr_original_url": "https://photos.example/1.jpg", "reference_strs": [DOG, CAT]}
    content = {"dataset_type": "val", "data": [row | {"caption_str": text} for text in (DOG, CAT)]}
    write_files(tmp_path, "train_images/a1.jpg", {"TextCaps.json": content})
    assert read_by_content(tmp_path) == {"train_images/a1.jpg": f"{DOG}|{CAT}"}
    assert read_dataset(tmp_path).splits == ["validation"]


def test_coco_excludes_flagged_captions_and_joins_panoptic_categories(tmp_path):
    images = [{"id": 1, "file_name": "a1.jpg"}]
    flags = [{"is_rejected": 1}, {"is_precanned": True}, {"is_rejected": False}]
    annotations = [
        {"image_id": 1, "caption": str(index)} | flag for index, flag in enumerate(flags)
    ]
    panoptic = {
        "images": images,
        "annotations": [{"image_id": 1, "segments_info": [{"category_id": 5}]}],
        "categories": [{"id": 5, "name": "sky"}],
    }
    files = {"a.json": {"images": images, "annotations": annotations}, "b.json": panoptic}
    dataset = read_dataset(
        write_files(tmp_path, "a1.jpg", files), Reading(join=[tmp_path / "b.json"])
    )
    assert (dataset.items[0].captions, dataset.get_column("categories")) == (("2",), ["sky"])


def test_encoding_option_overrides_detection(tmp_path):
    write_files(tmp_path, "a.jpg", {"t.csv": "image,caption\na.jpg,Łódź\n".encode("cp852")})
    assert read_by_content(tmp_path, encoding="cp852") == {"a.jpg": "Łódź"}
    for encoding, message in {"utf-8": "name its encoding", "zip": "not a text encoding"}.items():
        with pytest.raises(CutlineError, match=message):
            read_dataset(tmp_path, Reading(encoding=encoding))


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("A dog.\nA pup.\nA hound.\n", 3),
        ("a dog\n\na pup\n", 2),
        ("4711\n", 1),
        ("A dog .\r\r\nA pup .\r\r\n", 2),
        ("A dog runs. It is wet.\n\nThe sky is grey", 1),
        ("A dog runs.\n\nThe sky is grey.", 1),
        ("The photo shows:\n- a dog\n- a ball", 1),
        ("A brown dog with a red collar is running along a wide and\nempty beach.", 1),
    ],
)
def test_sidecar_holds_lines_or_prose(tmp_path, text, count):
    captions = read_dataset(write_files(tmp_path, "a.jpg", {"a.txt": text})).items[0].captions
    assert len(captions) == count
    assert " ".join(captions).split() == text.split()
