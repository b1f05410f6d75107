import numpy as np
import pytest
import torch
import transformers

from cutline.complexity.text_regressor import TextRegressor


@pytest.fixture
def regressor(tiny_bert):
    model = TextRegressor.from_pretrained(tiny_bert).eval()
    torch.nn.init.normal_(model.head.weight, generator=torch.Generator().manual_seed(0))
    return model


def test_padding_does_not_change_a_logit(regressor, monkeypatch):
    monkeypatch.setattr("cutline.utils.torch_devices.has_fast_bfloat16", lambda _: False)
    padded = regressor.predict_logits(["sky", "a crowd in the road " * 60])[0]
    assert padded == pytest.approx(regressor.predict_logits(["sky"])[0], abs=1e-4)


def test_tokens_after_the_first_window_change_the_logit(regressor):
    texts = ["a photo " * 150 + word * 100 for word in ("crowd ", "sky ")]
    windows, short_windows = regressor.tokenize_texts([texts[0], "a sky"])
    special_count = len(short_windows[0]) - 2
    assert sum(len(window) - special_count for window in windows) == 400
    assert short_windows == [regressor.tokenizer.encode("a sky").ids]
    assert abs(np.diff(regressor.predict_logits(texts))[0]) > 0.01


def test_loading_restores_the_transformers_log_level(tiny_bert, caplog):
    with caplog.at_level("INFO", "transformers"):
        TextRegressor.from_pretrained(tiny_bert)
        assert transformers.logging.get_verbosity() == transformers.logging.INFO
