import threading

from cutline.serving.batching import Batcher


def test_pending_requests_are_batched_and_workers_survive_errors():
    batch_sizes, release = [], threading.Event()

    def caption_batch(images, thread_count):
        release.wait()
        batch_sizes.append(len(images))
        return [image.decode("ascii") for image in images]

    batcher = Batcher(caption_batch)
    futures = [batcher.submit(b"%d" % index) for index in range(300)]
    release.set()
    assert [future.result() for future in futures] == list(map(str, range(300)))
    assert 1 < max(batch_sizes) <= 16
    for _ in range(70):
        assert isinstance(batcher.submit(b"\xff").exception(), UnicodeDecodeError)
    batcher.close()
