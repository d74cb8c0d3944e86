"""Render a summary for people and for other tools."""

from pathlib import Path

from rich.console import Console

from gpu_matrix.errors import ExitCode
from gpu_matrix.files import write_atomically
from gpu_matrix.matrix.records import SUMMARY_FILE, Summary
from gpu_matrix.matrix.report.terminal import print_summary
from gpu_matrix.stored import save
from gpu_matrix.terminal import print_line

HTML_FILE = "report.html"
MARKDOWN_FILE = "summary.md"
JUNIT_FILE = "junit.xml"
CSV_FILE = "cells.csv"
BENCHMARK_FILE = "github-benchmark.json"
FILES = (HTML_FILE, MARKDOWN_FILE, JUNIT_FILE, CSV_FILE, BENCHMARK_FILE)


def conclude(summary: Summary, out: Path, console: Console) -> ExitCode:
    """End a run or a merge: store its summary, write its reports and print its verdict."""
    save(summary, out / SUMMARY_FILE)
    write_reports(summary, out)
    print_summary(summary, console)
    print_line(console, f"Report: {out / HTML_FILE}")
    return ExitCode.OK if summary.verdict == "pass" else ExitCode.FAILED


def write_reports(summary: Summary, out_dir: Path) -> list[Path]:
    """Write every report into the folder of the run, and return their paths, the page first."""
    # Imported here so that the terminal table does not wait for matplotlib.
    from gpu_matrix.matrix.report import exports, markdown, page, privacy, text

    summary = text.printable_copy(privacy.public_copy(summary))
    renderers = {
        HTML_FILE: page.render,
        MARKDOWN_FILE: markdown.render,
        JUNIT_FILE: exports.junit,
        CSV_FILE: exports.csv_table,
        BENCHMARK_FILE: exports.github_benchmark,
    }
    for name, render in renderers.items():
        write_atomically(out_dir / name, render(summary))
    return [out_dir / name for name in renderers]
