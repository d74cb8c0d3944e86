"""Finds what each minor release of Keras changed, and writes docs/reference/atlas.md.

It goes on where it was stopped. Delete a file under --out to have that part done again.
"""

import argparse
from pathlib import Path

from benchmarks.atlas import page, survey

parser = argparse.ArgumentParser(prog="nox -s atlas --", description=__doc__)
parser.add_argument("--out", type=Path, default=Path("build/atlas"), help="default: %(default)s")
parser.add_argument("--releases", nargs="+", help="default: the last patch of each minor release")
parser.add_argument("--cases", nargs="+", default=[], help="only these models and programs")
args = parser.parse_args()

releases = args.releases or survey.minor_releases()
survey.survey(args.out, releases, args.cases)
if args.releases or args.cases:
    preview = args.out / page.PAGE.name
    preview.write_text(page.render(page.collect(args.out, releases), releases))
    print(f"Wrote {preview}. Only a whole run writes {page.PAGE}.")
elif unconfirmed := page.write(args.out, releases):
    print(f"No reproducer confirms {len(unconfirmed)} findings, which {page.PAGE} lists apart.")
