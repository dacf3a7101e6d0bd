"""The most frequent 8-byte sequences of a file that is larger than the pool. Runs on the host too.

Chunks go up on a second stream while the first counts. Where the distinct sequences do not fit the table (a
CapacityError says so), more --passes each count a share of them. With no file it makes up some text.
"""

import argparse

import numpy as np

import poolalgo as pa


def join(*eight):
    return sum(byte.astype("u8") << 8 * place for place, byte in enumerate(eight))


def build(chunk, capacity, k):
    """Returns a function that queues one pass over `data`, and returns a Future of its top (sequences, counts)."""
    counting, uploading = pa.current_stream(), pa.Stream("uploads")
    buffers = [pa.empty(chunk + 7, "u1") for _ in range(2)]
    table = pa.Vector(capacity, ("u8", "i8"))  # Sorted sequences, and their counts.

    def run(data, part=0, passes=1):
        table.clear()
        is_free = [counting.record()] * 2
        for index, start in enumerate(range(0, len(data) - 7, chunk)):
            piece = data[start : start + chunk + 7]  # Chunks overlap, so that no sequence is cut.
            buffer, n = buffers[index % 2][: len(piece)], len(piece) - 7
            uploading.wait(is_free[index % 2])
            pa.copy(piece, out=buffer, stream=uploading)
            counting.wait(uploading)
            sequences = pa.transform(join, *(buffer[place : place + n] for place in range(8)))
            is_free[index % 2] = counting.record()

            share = pa.select(sequences, lambda s: (s * 0x9E3779B97F4A7C15 >> 40) % passes == part)
            merged = pa.merge_by_key(*table, *pa.unique(share, return_counts=True))
            pa.reduce_by_key(*merged, out=table)
        counts, rows = pa.top_k(table[1], k)
        return pa.fetch((pa.gather(table[0], rows), counts))

    return run


def best_of(futures, k):
    """The passes' results as one list of (sequence, count); among equal counts, the least number comes first."""
    found = [(-int(count), int(key)) for future in futures for key, count in zip(*future.result(), strict=True)]
    return [(key.to_bytes(8, "little"), -count) for count, key in sorted(found)[:k]]


def made_up_text(size):
    words = np.frombuffer(b"the pool a stream sorts and scans no wait ", "u1").reshape(-1, 6)
    return words[np.random.default_rng(0).zipf(2, -(-size // 6)) % len(words)].ravel()[:size]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--passes", type=int, default=1)
    options = parser.parse_args(argv)
    if options.passes < 1:
        parser.error("--passes must be 1 or more")
    try:
        data = np.memmap(options.file, "u1", "r") if options.file else made_up_text(20 << 20)
        with pa.configure("16MiB") as pool, pa.Stream("counting"):
            run = build(chunk=1 << 16, capacity=1 << 16, k=5)
            best = best_of([run(data, part, options.passes) for part in range(options.passes)], 5)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.file}: {error}")
    except pa.CapacityError:
        parser.error("the distinct sequences do not fit the table: give more --passes")
    print(f"{len(data):,} bytes went through a pool of {pool.stats().limit:,}")
    print(", ".join(f"{sequence!r}: {count:,}" for sequence, count in best))


if __name__ == "__main__":
    main()
