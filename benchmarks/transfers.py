"""Upload and readback beside plain wgpu calls, and `stream` beside a loop.

benchmarks/run --lavapipe transfers
"""

import argparse
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import wgpu
from catalogue import MODELS, sentence
from timing import figure, print_table, turn_about

import wgpu_runtime as wr


def percentiles(times: Sequence[float]) -> list[str]:
    return [f"{value:.3f}" for value in np.percentile(times, [50, 99])]


def transfer_rows(device: wr.Device, nbytes: int) -> Iterator[Sequence[str]]:
    (adapter, *_) = (a for a in wgpu.gpu.enumerate_adapters_sync() if a.summary == device.summary)
    plain, array = adapter.request_device_sync(), np.random.default_rng(0).random(nbytes // 4, "f4")
    buffer = plain.create_buffer(size=nbytes, usage="STORAGE|COPY_SRC|COPY_DST")
    data = wr.BufferTensorData(array.size, device=device)

    # An upload has ended when a word can be read back after it.
    def our_upload() -> None:
        data.upload(array, array.size)
        data.download(1)

    def plain_upload() -> None:
        plain.queue.write_buffer(buffer, 0, array)
        plain.queue.read_buffer(buffer, 0, 4)

    def plain_readback() -> np.ndarray:
        return np.frombuffer(plain.queue.read_buffer(buffer), np.float32)

    for title, rivals in (
        ("Upload", {"ours": our_upload, "plain": plain_upload}),
        ("Readback", {"ours": lambda: data.download(array.size), "plain": plain_readback}),
    ):
        times = turn_about(rivals, rounds=10)
        yield (
            f"{title}, {nbytes >> 10:,} KiB",
            *percentiles(times["ours"]),
            *percentiles(times["plain"]),
        )
    assert np.array_equal(data.download(array.size), array) and np.array_equal(
        plain_readback(), array
    )


def stream_rows(worker: wr.Worker, length: int, count: int) -> Iterator[Sequence[str]]:
    inputs, handed_over = sentence(length), []

    def items() -> Iterator[object]:
        handed_over.clear()
        for _ in range(count):
            handed_over.append(time.perf_counter())
            yield inputs

    def measure(results: Iterable[object]) -> tuple[list[float], float]:
        arrivals = [time.perf_counter() for _ in results]
        latencies = [(end - start) * 1000 for start, end in zip(handed_over, arrivals, strict=True)]
        return latencies, count / (arrivals[-1] - handed_over[0])

    worker.run(inputs)
    ways = {
        "A loop over run": lambda: map(worker.run, items()),
        "stream": lambda: worker.stream(items()),
    }
    rounds = [{title: measure(way()) for title, way in ways.items()} for _ in range(3)]
    for title in ways:
        latencies = [latency for each in rounds for latency in each[title][0]]
        yield title, *percentiles(latencies), figure(np.median([each[title][1] for each in rounds]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=50)
    parser.add_argument("--length", type=int, default=16)
    arguments = parser.parse_args()
    device = wr.default_device()
    print(device.summary)
    rows = itertools.chain(*(transfer_rows(device, size) for size in (4 << 10, 1 << 20, 16 << 20)))
    print_table(
        ("ms", "Ours, median", "99th percentile", "Plain wgpu, median", "99th percentile"), rows
    )
    worker = wr.Worker(wr.load(MODELS["minilm"].path()), backend="gpu")
    header = f"MiniLM, {arguments.length} tokens", "Median ms", "99th percentile", "Items a second"
    print_table(header, stream_rows(worker, arguments.length, arguments.items))


if __name__ == "__main__":
    main()
