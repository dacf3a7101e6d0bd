import json
import sys

import poolalgo as pa
from profiling import overhead


def test_the_baseline_of_the_benchmark_has_no_hooks_and_still_works(pool):
    x = pa.arange(3)
    with pool.record() as recording:
        with overhead.bypassing()():
            assert pa.to_host(pa.transform(lambda x: x + 1, x)).tolist() == [1, 2, 3]
        assert recording._trace().allocations == []
        pa.transform(lambda x: x + 1, x)
        assert recording._trace().allocations != []


def test_the_benchmark_reports_every_mode(tmp_path, monkeypatch):
    monkeypatch.setattr(overhead, "CALLS", 2)
    monkeypatch.setattr(sys, "argv", ["overhead", "--rounds", "1", "--json", str(tmp_path / "result.json")])
    overhead.main()
    costs = json.loads((tmp_path / "result.json").read_text())["calls"]["sort"]["cost"]
    assert list(costs) == ["off", "nvtx", "record", "record lines", "audit"]
