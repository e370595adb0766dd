"""Judges the benchmark."""

from dataclasses import replace
from typing import Iterator, List, Optional

from envdoctor.engine.diagnosis import Progress, diagnose, quiet, target_of
from envdoctor.knowledge.cuda import fp32_rating
from envdoctor.model.declarations import matches
from envdoctor.model.findings import SEVERITIES, Finding, error, warning
from envdoctor.model.report import BenchReport, DeviceBench, Report, Training
from envdoctor.model.settings import Settings
from envdoctor.model.units import count
from envdoctor.probes.bench import BenchRun, run_bench

# Relative difference of the first step's loss and gradient from float64 on the CPU.
TOLERANCE = {"fp32": 0.01, "fp16": 0.1, "bf16": 0.1}
MUST_FALL_TO = 0.5
SLOW = 0.25  # of the card's rating
HARDWARE = "Update the driver and run `envdoctor bench` again. If it stays, undo any overclock."
CAN_STOP_TRAINING = ("python", "cuda", "torch", "wsl", "memory")


def _judge_training(device: DeviceBench, training: Training) -> Iterator[Finding]:
    where = f"{device.device} ({device.name}) in {training.precision}"
    first, last, difference = training.loss_first, training.loss_last, training.cpu_difference
    if first is None or last is None:
        found = error(f"The loss on {where} is not finite.", remedy=HARDWARE)
        yield replace(found, id="bench.not-learning")
    elif difference is None or difference > TOLERANCE[training.precision]:
        apart = "is not finite" if difference is None else f"differs by {difference:.1%}"
        evidence = [f"the gradient {apart}; {TOLERANCE[training.precision]:.0%} is allowed"]
        message = f"The first step on {where} disagrees with the CPU."
        yield replace(error(message, evidence=evidence, remedy=HARDWARE), id="bench.wrong-result")
    elif last > first * MUST_FALL_TO:
        evidence = [f"{first:.3f} at first, {last:.3f} after {training.steps} steps"]
        found = error(f"The loss on {where} does not fall.", evidence=evidence, remedy=HARDWARE)
        yield replace(found, id="bench.not-learning")


def _judge_device(device: DeviceBench, failure: Optional[str]) -> Iterator[Finding]:
    if failure:
        found = error(f"Training on {device.device} ({device.name}) failed.", evidence=[failure])
        yield replace(found, id="bench.fails")
    for training in device.trainings:
        yield from _judge_training(device, training)
    rating, rate = fp32_rating(device.name), device.matmul_tflops
    if rating and rate is not None and rate < rating * SLOW:
        found = warning(
            f"{device.device} ({device.name}) multiplies matrices far more slowly than it should.",
            evidence=[f"{rate:.2f} TFLOPS in fp32, against a rating of {rating:g}"],
            remedy="Look for another job on it, a power limit, or overheating.",
            commands=["nvidia-smi -q -d PERFORMANCE"],
        )
        yield replace(found, id="bench.slow")


def judge_bench(
    run: BenchRun, python: str, gpus: Optional[int], needed: Optional[int] = None
) -> BenchReport:
    """A failure beyond the first `needed` GPUs does not stop this job, so it is only a warning."""
    findings: List[Finding] = []
    devices = []
    for position, device in enumerate(run.devices):
        found = list(_judge_device(device, run.failures.get(device.device)))
        finished = device.matmul_tflops is not None
        devices.append(
            replace(device, passed=finished and all(f.severity != "error" for f in found))
        )
        spare = bool(needed) and position >= (needed or 0)
        findings += [
            replace(finding, severity="warning") if spare else finding for finding in found
        ]
    if run.interruption:
        remedy = "" if gpus == 0 or run.devices else "To train on the CPU instead, pass --gpus 0."
        stopped = error("The benchmark could not train.", evidence=run.interruption, remedy=remedy)
        findings.append(replace(stopped, id="bench.fails"))
    elif gpus and len(devices) < gpus:
        message = f"{count(gpus, 'GPU')} were asked for, and torch sees {len(devices)}."
        findings.append(replace(error(message), id="cuda.too-few-gpus"))
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    return BenchReport(Report(python, tuple(findings)), tuple(devices))


def bench_after_fix(settings: Settings, progress: Progress) -> BenchReport:
    target = target_of(settings)
    gpus = 0 if target.gpus == 0 else settings.gpus
    run = run_bench(target, gpus, settings.timeout, lambda stage: progress(f"Benchmark: {stage}"))
    result = judge_bench(run, target.python, gpus, target.gpus)
    kept = (
        f
        for f in result.report.findings
        if f.severity == "error" or not matches(f.id, settings.ignore)
    )
    return replace(result, report=replace(result.report, findings=tuple(kept)))


def bench(settings: Settings, progress: Progress = quiet) -> BenchReport:
    """When it cannot train at all, the checks are asked why."""
    target = target_of(settings)
    run = run_bench(target, settings.gpus, settings.timeout, lambda s: progress(f"Benchmark: {s}"))
    result = judge_bench(run, target.python, settings.gpus)
    if not run.interruption and not run.failures:
        return result
    checked = diagnose(replace(settings, only=CAN_STOP_TRAINING, quick=True), progress).report
    causes = tuple(f for f in checked.findings if f.severity == "error" and not f.caused_by)
    own = (
        replace(finding, caused_by=causes[0].id)
        if causes and finding.id == "bench.fails"
        else finding
        for finding in result.report.findings
        if finding.id not in {cause.id for cause in causes}
    )
    return replace(result, report=replace(result.report, findings=(*causes, *own)))
