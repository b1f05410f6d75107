"""Builds dataset directories and archives from a mapping of names to contents."""

import io
import json
import tarfile
import zipfile

import pyarrow
import pyarrow.parquet

from cutline import Reading, read_dataset


def encode_files(images="", files=None):
    """An image's content is its name, as reading a dataset decodes none. Objects become JSON."""

    def encode_content(content):
        if isinstance(content, bytes):
            return content
        return (content if isinstance(content, str) else json.dumps(content)).encode()

    names = images.split() if isinstance(images, str) else images
    contents = {name: name for name in names} | (files or {})
    return {name: encode_content(content) for name, content in contents.items()}


def write_files(directory, images="", files=None):
    for name, content in encode_files(images, files).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def build_zip(images="", files=None):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in encode_files(images, files).items():
            archive.writestr(name, data)
    return content.getvalue()


def build_tar(images="", files=None):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in encode_files(images, files).items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def build_parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), content := io.BytesIO())
    return content.getvalue()


def embed_images(names):
    return [{"bytes": name.encode(), "path": name} for name in names.split()]


def format_jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read_by_content(source, field="captions", **options):
    """Return a field of each sample, by the content of its file. Captions are joined by '|'."""
    samples = read_dataset(source, Reading(**options)).items
    values = {
        sample.path.read_text() if sample.path.exists() else f"missing {sample.name}": (
            "|".join(sample.captions) if field == "captions" else getattr(sample, field)
        )
        for sample in samples
    }
    assert len(values) == len({sample.name for sample in samples}) == len(samples)
    return values
