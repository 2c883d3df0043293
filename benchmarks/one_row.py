"""The time to score one raw row, with `load` and with the exported model under ONNX Runtime.

The goal for `load` is 2 ms.

    python benchmarks/one_row.py
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd

from gatewright.flows import Session, export, load

ROWS, CALLS = 2000, 500


def customers(*, written: bool) -> pd.DataFrame:
    """Six numbers and eight text columns, as in Adult. `written` adds money, dates and the like."""
    draw = np.random.default_rng(0)
    table = {f"number_{n}": draw.normal(size=ROWS) for n in range(6)}
    for n in range(8):
        table[f"text_{n}"] = draw.choice([f"level {level}" for level in "abcdefghijkl"], ROWS)
    frame = pd.DataFrame(table)
    if written:
        frame["fee"] = [f"${fee:,.2f}" for fee in draw.uniform(0, 5000, ROWS)]
        frame["rate"] = [f"{rate:.1%}" for rate in draw.uniform(size=ROWS)]
        frame["since"] = pd.to_datetime(draw.integers(0, 20000, ROWS), unit="D").astype(str)
        frame["call"] = [f"0:{n // 60:02}:{n % 60:02}" for n in draw.integers(0, 3600, ROWS)]
    return frame


def report(name: str, call: Callable[[], Any]) -> None:
    times = []
    for _ in range(CALLS):
        started = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - started))
    median, slow = statistics.median(times), statistics.quantiles(times, n=100)[-1]
    print(f"{name:<52}{median:>8.3f}{slow:>8.3f}")


def main() -> None:
    labels = np.random.default_rng(1).integers(0, 2, ROWS)
    print(f"{'Milliseconds for one row':<52}{'median':>8}{'99 %':>8}")
    with (
        Session(device="reference", workers=1, track=False, progress=False) as session,
        tempfile.TemporaryDirectory() as folder,
    ):
        for written, name in enumerate(["14 columns", "with money, dates and durations"]):
            frame = customers(written=bool(written))
            run, row = session.train(frame, labels), frame.head(1)
            model = load(run)
            report(f"{name}: dict", partial(model.predict_proba, row.to_dict("records")[0]))
            report(f"{name}: frame", partial(model.predict_proba, row))
            exported = export(run, out=Path(folder, f"{written}.onnx"))
            feed = {each.name: row[each.name].to_numpy() for each in exported.inputs}
            runtime = onnxruntime.InferenceSession(exported.out)
            report(f"{name}: ONNX Runtime", partial(runtime.run, None, feed))
        words = np.random.default_rng(3).integers(0, 5000, (ROWS, 20))
        notes = pd.DataFrame({"note": [" ".join(f"w{word}" for word in row) for row in words]})
        model = load(session.train(notes, labels, text="note", iterations=2, tol=0))
        report("a text of 20 words: dict", partial(model.predict_proba, notes.iloc[0].to_dict()))
        pixels = np.random.default_rng(2).random((ROWS, 784))
        model = load(session.train(pixels, labels, iterations=2, tol=0))
        report("784 features: array", partial(model.predict_proba, pixels[:1]))
        wide = pd.DataFrame(pixels).add_prefix("pixel_")
        model = load(session.train(wide, labels, iterations=2, tol=0))
        report("784 columns: dict", partial(model.predict_proba, wide.iloc[0].to_dict()))
        report("784 columns: frame", partial(model.predict_proba, wide.head(1)))


if __name__ == "__main__":
    main()
