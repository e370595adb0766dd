"""check, fix, bench and undo. Each imports its engine when it runs, so that --help is quick."""

import sys
from dataclasses import asdict, replace
from typing import Any, Optional

import click

from envdoctor import __version__
from envdoctor.cli.consent import Consent
from envdoctor.cli.options import Invocation, invocation, options
from envdoctor.model.options import switch
from envdoctor.model.report import EXIT_STATUS, SCHEMA, FixReport, RunSummary
from envdoctor.render import changes
from envdoctor.render.report import FixCommand, check_lines, fix_command
from envdoctor.render.terminal import Line, StatusLine, show

LAUNCH = click.argument("launch", nargs=-1, metavar="[-- TRAINING COMMAND]")


def _fix_command(call: Invocation) -> FixCommand:
    from envdoctor.probes.host import user_shell

    return fix_command(call.given, user_shell())


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="envdoctor", message="%(prog)s %(version)s")
def envdoctor() -> None:
    """Find why PyTorch training will not start, repair it, and prove it by training."""


@envdoctor.command()
@options("python gpus vram platform quick rehearse only ignore strict timeout format")
@LAUNCH
def check(**given: Any) -> int:
    """Diagnose the machine, the environment and the job.

    Changes nothing, and runs the job's code only with --rehearse. Exits with 0 when ready, 1 when
    blocked, and 3 when something could not be found out.
    """
    from envdoctor.engine.diagnosis import diagnose

    call = invocation(given)
    with StatusLine() as status:
        report = diagnose(call.settings, status).report
    call.answer(report.to_json(), check_lines(report, _fix_command(call)))
    return EXIT_STATUS[report.verdict]


@envdoctor.command()
@options("apply yes unsafe no-bench torch-index")
@options("python gpus vram platform rehearse only ignore timeout format")
@LAUNCH
def fix(**given: Any) -> int:
    """Show the plan that would repair what check finds, or carry it out."""
    from envdoctor.engine.diagnosis import diagnose
    from envdoctor.engine.repair import repair
    from envdoctor.probes.torch_index import index_root

    call = invocation(given)
    apply, yes, unsafe, no_bench = (
        switch(call.options, n) for n in ("apply", "yes", "unsafe", "no_bench")
    )
    if call.settings.torch_index:
        index_root(call.settings.torch_index)  # refuses a wrong one before anything is changed
    # A preview contacts no index but one that the user has named.
    settings = replace(call.settings, online=apply or bool(call.settings.torch_index))
    with StatusLine() as status:
        if apply:
            consent = Consent(yes, unsafe, sys.stderr if call.json else sys.stdout, status)
            result = repair(settings, consent, status, run_bench=not no_bench)
        else:
            diagnosis = diagnose(settings, status)
            result = FixReport(diagnosis.report, diagnosis.repairs)
    lines = changes.outcome_lines if apply else changes.dry_run_lines
    call.answer(result.to_json(), lines(result, _fix_command(call)))
    return EXIT_STATUS[result.report.verdict]


@envdoctor.command()
@options("python gpus timeout format")
def bench(**given: Any) -> int:
    """Train a small model on each GPU, and judge the result."""
    from envdoctor.engine import bench as engine

    call = invocation(given)
    with StatusLine() as status:
        result = engine.bench(call.settings, status)
    call.answer(result.to_json(), changes.bench_report_lines(result, _fix_command(call)))
    return EXIT_STATUS[result.report.verdict]


@envdoctor.command()
@options("list format")
@click.argument("run", required=False)
def undo(run: Optional[str], **given: Any) -> int:
    """Revert the last `fix --apply`, or the run named."""
    from envdoctor.engine import undo as engine

    call = invocation(given)
    if given["list"]:
        runs = engine.list_runs()
        lines = [line for summary in runs for line in changes.run_lines(summary)]
        document = {"schema": SCHEMA, "verdict": "ready", "runs": [asdict(r) for r in runs]}
        call.answer(document, lines or [Line("No fix has been applied.")])
        return 0

    def announce(summary: RunSummary) -> None:
        lines = changes.run_lines(summary, lead="Undoing run ")
        show(lines, sys.stderr if call.json else sys.stdout)

    with StatusLine() as status:
        result = engine.undo(run, announce, status)
    call.answer(result.to_json(), changes.undo_lines(result))
    return EXIT_STATUS[result.verdict]
