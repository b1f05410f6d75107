import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants
from skip_policy import NO_GPU, skip_when_offline

from cutline import CutlineError
from cutline.utils.hub import resolve_checkpoint_directory


@pytest.mark.parametrize(
    ("reason", "strict", "exit_code"), [("no Java", "1", 1), (NO_GPU, "1", 0), ("no Java", "", 0)]
)
def test_strict_mode_fails_on_a_removable_skip(tmp_path, reason, strict, exit_code):
    (tmp_path / "test_a.py").write_text(f"import pytest\ndef test_a(): pytest.skip({reason!r})")
    variables = {
        "CUTLINE_TEST_STRICT": strict,
        "PYTHONPATH": str(Path(__file__).parent),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-p", "skip_policy"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=False)
    assert result.returncode == exit_code


def test_only_an_unreachable_hub_causes_a_skip(monkeypatch):
    with pytest.raises(CutlineError), skip_when_offline():
        resolve_checkpoint_directory("not a hub name")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(pytest.skip.Exception), skip_when_offline():
        resolve_checkpoint_directory("owner/absent")
