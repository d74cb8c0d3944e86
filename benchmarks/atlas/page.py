"""Turns the stored checks into docs/reference/atlas.md, its reproducers and `check`'s own list."""

import json
import re
import shutil
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import jinja2

from benchmarks.atlas import survey, wording
from gpu_matrix.check import known_changes

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "atlas.md"
REPRODUCERS = PAGE.with_suffix("")


def collect(out, releases):
    digests = {each: json.loads(survey.digests_file(out, each).read_bytes()) for each in releases}
    found = {"steps": [], "unconfirmed": [], "unfinished": [], "compared": 0, "replayed": 0}
    for pair in reversed(list(pairwise(releases))):
        old, new = (digests[release] for release in pair)
        found["compared"] += len(survey.in_both(old, new))
        files = {case: survey.result_file(out, pair, case) for case in survey.to_check(old, new)}
        checks = {case: survey.stored_check(file) for case, file in files.items()}
        finished = [case for case, check in checks.items() if check and check.ended]
        found["replayed"] += len({*finished} - survey.program_names())
        found["unfinished"] += [(pair, case) for case in checks if case not in finished]
        entries, in_loops = _sort_changes(checks, new["parts"])
        rows = [_row(pair, key, seen) for key, seen in sorted(entries.items())]
        found["unconfirmed"] += [(pair, row) for row in rows if not row["source"]]
        rows = [row for row in rows if row["source"]]
        found["steps"].append({"pair": pair, "rows": rows, "in_loops": in_loops})
    return found | {"models": len(digests[releases[-1]]["cases"])}


def _sort_changes(checks, stock):
    """The changes of each of Keras's parts, and the cases with each change in Keras's loops."""
    entries, in_loops = defaultdict(list), defaultdict(dict)
    for case, check in checks.items():
        for change in check.changes if check else ():
            call = next((each.kind for each in check.fits if each.number == change.call), None)
            if entry := wording.entry_of(change, stock):
                entries[entry].append(change)
            elif what := wording.change_in_a_loop(change, call):
                in_loops[what][case] = None
    return entries, {what: list(cases) for what, cases in in_loops.items()}


def _row(pair, key, changes):
    part, aspect = key
    change = next((each for each in changes if each.reproducer), changes[0])
    source = change.reproducer.source if change.reproducer else ""
    stem = re.sub(r"\W+", "_", f"{pair[1]} {part.name} {aspect}".lower()).strip("_")
    return {
        "name": part.name,
        "aspect": aspect,
        "what": wording.sentence(part, change.cause, source),
        "size": wording.size_of(change.cause),
        "file": f"keras_{stem}.py",
        "source": source,
    }


def render(found, releases):
    template = Path(__file__).with_name("page.md.jinja").read_text()
    return jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        found,
        releases=releases,
        entries=sum(len(step["rows"]) for step in found["steps"]),
        tensorflow=survey.TENSORFLOW_FOR_KERAS_3,
    )


def write(out, releases):
    """Returns the entries that no reproducer confirms."""
    found = collect(out, releases)
    shutil.rmtree(REPRODUCERS, ignore_errors=True)
    REPRODUCERS.mkdir()
    for row in (row for step in found["steps"] for row in step["rows"]):
        (REPRODUCERS / row["file"]).write_text(row["source"])
    PAGE.write_text(render(found, releases))
    known = [
        {"release": step["pair"][1].rpartition(".")[0], "part": row["name"]}
        | {key: row[key] for key in ("aspect", "what")}
        for step in found["steps"]
        for row in step["rows"]
    ]
    known_changes.FILE.write_text("[\n" + ",\n".join(map(json.dumps, known)) + "\n]\n")
    return found["unconfirmed"]
