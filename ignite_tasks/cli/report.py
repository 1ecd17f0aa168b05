"""List and compare runs."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ignite_tasks.cli import options as shared
from ignite_tasks.core.atomic_io import write_atomically
from ignite_tasks.core.errors import UserError
from ignite_tasks.reports import aggregation, formats, tables
from ignite_tasks.reports.page import render_page
from ignite_tasks.reports.runs import RunView, list_run_paths, resolve_run_names

# A terminal cannot scroll sideways. The limit applies to settings and to `evaluate` scores.
MAX_TEXT_COLUMNS = 6


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="*", metavar="RUN", help="runs or sweep directories (default: all runs)"
    )
    shared.add_out(parser)
    parser.add_argument(
        "--aggregate-over",
        action="append",
        default=[],
        metavar="NAME",
        help="mean, standard deviation and count of runs that differ only in NAME; repeatable",
    )
    output_format = parser.add_mutually_exclusive_group()
    output_format.add_argument("--csv", action="store_true", help="print the table or logs as CSV")
    output_format.add_argument("--markdown", action="store_true", help="print a Markdown table")
    output_format.add_argument("--latex", action="store_true", help="print a LaTeX tabular")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write one self-contained page")


def run(options: Namespace) -> None:
    output_directory = options.out
    paths = resolve_run_names(options.runs, output_directory) or list_run_paths(output_directory)
    runs = [RunView.from_directory(path, _get_run_name(path, output_directory)) for path in paths]
    prints_table = options.csv or options.markdown or options.latex
    if not runs:
        if options.html or options.markdown or options.latex:
            raise UserError(f"There are no runs in {output_directory}. Name a directory with -o.")
        if not options.csv:
            print(f"There are no runs in {output_directory}.")
        return
    aggregation.check_setting_names(runs, options.aggregate_over)
    if options.html:
        page = render_page(runs, options.aggregate_over)
        with write_atomically(options.html) as partial_path:
            partial_path.write_bytes(page.encode(errors="replace"))
        print(f"Result: {options.html}", file=sys.stderr if prints_table else sys.stdout)
    if prints_table or not options.html:
        _print_report(runs, options)


def _get_run_name(path: Path, output_directory: Path) -> str:
    return str(path.relative_to(output_directory) if output_directory in path.parents else path)


def _print_report(runs: list[RunView], options: Namespace) -> None:
    shows_logs = bool(options.runs) and not options.aggregate_over
    if options.aggregate_over:
        groups = aggregation.group_runs(runs, options.aggregate_over)
        table = aggregation.build_aggregate_table(groups)
    else:
        table = tables.build_run_table(runs)
    if options.csv:
        sys.stdout.write(formats.format_csv(tables.build_log_table(runs) if shows_logs else table))
    elif options.markdown:
        print(formats.format_markdown(tables.shorten_header(table)))
    elif options.latex:
        print(formats.format_latex(tables.shorten_header(table)))
    else:
        if shows_logs:
            _print_details(runs)
        _print_text_table(table, None if options.aggregate_over else MAX_TEXT_COLUMNS)


def _print_details(runs: list[RunView]) -> None:
    for run in runs:
        log_text = formats.format_text([row[1:] for row in tables.build_log_table([run])])
        print(formats.format_cell(run.name))
        print(log_text if run.log else "Nothing is logged yet.", end="\n\n")
    for table in (tables.build_settings_table(runs), tables.build_evaluation_table(runs)):
        if len(table) > 1:
            print(formats.format_text(table), end="\n\n")


def _print_text_table(table: tables.Table, max_columns: int | None) -> None:
    omitted: set[int] = set()
    for prefix in (tables.SETTING_PREFIX, "evaluation") if max_columns else ():
        indices = [index for index, name in enumerate(table[0]) if name.startswith(prefix)]
        # The columns that most runs have a value in are kept.
        indices.sort(key=lambda index: sum(row[index] is None for row in table))
        omitted.update(indices[max_columns:])
    table = [[cell for index, cell in enumerate(row) if index not in omitted] for row in table]
    print(formats.format_text(tables.shorten_header(table)))
    if omitted:
        print(f"{len(omitted)} more columns are in --csv, --markdown and --html.")
