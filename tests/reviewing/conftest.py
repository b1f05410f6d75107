import pytest
from review_support import StubWorker, Workspace


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def worker(monkeypatch):
    stub = StubWorker()
    monkeypatch.setattr("cutline.reviewing.session.WorkerProcess", lambda *_: stub)
    return stub
