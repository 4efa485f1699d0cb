"""What a run tells the user on standard error."""

import itertools

import numpy as np

from gpukde.cli import options
from gpukde.cli.data import Data
from gpukde.cli.job import Job, Result
from gpukde.cli.messages import say
from gpukde.cli.names import listing
from gpukde.cli.reading import Column, complete_rows
from gpukde.fitting.axes import scales_of

MOST_LISTED = 20


def summarise(job: Job, data: Data, results: dict[str, Result], at: list[Column] | None, seconds: np.ndarray) -> None:
    [(model, places, *_), *_], label, by = results.values(), data.one("label"), data.one("by")
    lines = [("rows", f"{len(data.columns[0].values):,} used{data.left_out}")]
    if at is None and places:
        averaged = any(result.places and result.places.averaged for result in results.values())
        lines.append(("grid", " x ".join(f"{len(axis):,}" for axis in places.axes) + ", cell means" * averaged))
    elif at is not None:
        unknown = int(np.count_nonzero(~complete_rows(at)))
        lines.append(
            ("at", f"{len(at[0].values):,} rows" + f", {unknown:,} left empty for a missing value" * (unknown > 0))
        )
    lines += [("factor", f"{c.name}: {listing(c.classes)}") for c in data.of("x") if c.classes]
    lines += [(c.role, f"{len(c.classes):,} in {c.name}") for c in data.of("groups", "by") if c.classes]
    if label and label.classes:
        lines.append(("classes", listing(label.classes if by else [label.classes[code] for code in model.classes_])))
    lines.append(("backend", model.backend_))
    for name, result in itertools.islice(results.items(), MOST_LISTED):
        (option, text), selection = options.chosen_text(result.model), getattr(result.model, "selection_", None)
        lines.append(
            (option, text + (f" (chosen by {selection.method})" if selection else "") + f" for {name}" * bool(by))
        )
        if hasattr(result.model, "alpha_"):
            lines.append(("alpha", f"{result.model.alpha_:.9g}" + f" for {name}" * bool(by)))
    if job.command == "density":
        scales = scales_of(model.model_)
        per = ["km²"] * bool(scales.sphere) + [scale.unit_name for scale in scales.columns if scale.time]
        lines += [("density", " ".join(f"per {unit}" for unit in per))] * bool(per)
    lines.append(("time", "{:.2f} s (read {:.2f}, estimate {:.2f}, write {:.2f})".format(seconds.sum(), *seconds)))
    for name, line in lines:
        say(f"{name + ':':<13}{line}")
