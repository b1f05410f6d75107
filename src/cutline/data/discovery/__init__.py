"""Discovery: which files of a directory hold its dataset.

Each candidate file is read by the format that best matches it. A file with captions outranks one
without, and then a standard name outranks any other. Files of equal rank must be parts of one
dataset, or the choice is the user's. Every file that is passed over gets a message.
"""

from cutline.data.discovery.file_names import is_dataset_file, is_metadata_file
from cutline.data.discovery.result_tables import EMBEDDING_INDEX_SUFFIX
from cutline.data.discovery.search import Discovery, discover_annotations

__all__ = [
    "EMBEDDING_INDEX_SUFFIX",
    "Discovery",
    "discover_annotations",
    "is_dataset_file",
    "is_metadata_file",
]
