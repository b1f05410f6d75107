import numpy as np
from scans import create_photo, train_on_marked_scans, write_marked_scans

import cutline
from cutline.classification.marks import MARK_CORNER, MARK_PREFIX
from cutline.classification.networks import run_color_network


def test_mark_network_reads_the_symbol_in_photos(tiny_encoder, tmp_path):
    data = write_marked_scans(tmp_path / "scans")
    result = train_on_marked_scans(data, tmp_path / "model", str(tiny_encoder))
    assert result.test.accuracy.value == 1
    classifier, samples = (
        cutline.classify.load(result.model),
        cutline.read_dataset(data).items[::20],
    )
    arrays, expected = classifier.ensemble.shared_arrays, [row.columns["label"] for row in samples]
    np.testing.assert_allclose(arrays[MARK_CORNER] + 1 / 8, (29 / 210, 122 / 150), atol=0.08)

    photos = [create_photo(sample.path, seed)[0] for seed, sample in enumerate(samples)]
    assert [prediction.label for prediction in classifier.predict(photos)] == expected
    crops = (classifier.rectifier.rectify(photo, 160).resize((160, 160)) for photo in photos)
    marks = classifier.ensemble.crop_marks(map(np.asarray, crops))
    indices = run_color_network(arrays, MARK_PREFIX, marks).argmax(1)
    assert [classifier.classes[index] for index in indices] == expected
