"""Say what each reading means, and what to try. docs/audit.md lists the runs on which each piece of advice was tried.

`report.facts` says what was audited. `run` is a run's folder, and `command` holds the words after `zoo audit`.
`state_options` gives, by layer, the setting that sizes its state, and `can_penalise` says whether a decay penalty can
be added. Advice names no option that these do not list.
"""

import math
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ess.reporting.findings import Findings
from ess.reporting.measurement import Measurement, peak_ess
from ess.reporting.reading import TOKENS_PER_STATE, Reading
from ess.reporting.statistics import interval
from ess.reporting.table import joined, layer_names, number

GROWING = {"attention": "Attention with no window at this length", "convolution": "A long convolution"}
SMALL_STATE = 8  # a smaller one held recall back even where a third of it was used
GROWTH = 4  # doubling a small state did not help
HIGH_ACCURACY = 0.9


class Advice(NamedTuple):
    """An Advice says what the reading of some layers means, and what to try.

    `meaning` holds for any model, so that a sweep can say it once.
    """

    meaning: str
    detail: str = ""
    action: str = ""
    command: str = ""


class Case(NamedTuple):
    """A Case names the layers, in one model or in several, that get the same advice."""

    layers: str
    advice: Advice


class Topic(NamedTuple):
    """A Topic holds one reading, its meaning, and the cases that have it."""

    reading: str
    meaning: str
    cases: list[Case]


def advise(reports: Sequence[Findings]) -> list[Topic]:
    """Return a topic for each reading and kind of layer, over all the models together."""
    places: dict[tuple[str, str], dict[Advice, list[str]]] = {}
    for report in reports:
        for reading, layers, advice in _for_one_model(report):
            place = layers if len(reports) == 1 else f"{report.label} ({layers})"
            places.setdefault((reading, advice.meaning), {}).setdefault(advice, []).append(place)
    order = ["not learned", *WRITERS, "total only"]
    return [
        Topic(reading, meaning, [Case("; ".join(where), advice) for advice, where in cases.items()])
        for (reading, meaning), cases in sorted(places.items(), key=lambda topic: order.index(topic[0][0]))
    ]


def in_words(*reports: Findings) -> str:
    """Say what the readings mean and what to try, for a person who has not met ESS."""
    lines = []
    for reading, meaning, cases in advise(reports):
        if len(reports) == 1:
            lines += [f"{reading.capitalize()}: {one.layers}. {meaning}{_steps(one.advice, '  ')}" for one in cases]
        else:
            lines.append(f"{reading.capitalize()}. {meaning}")
            lines += [f"  {one.layers}.{_steps(one.advice, '    ')}" for one in cases]
    if windowed := dict.fromkeys(one.name for report in reports for one in report.measurements if one.window):
        lines.append(
            f"For {', '.join(windowed)}, ESS and the ceiling hold only for a window around each cut. "
            "Raise seconds or memory to widen it."
        )
    return "\n".join(lines)


def _steps(advice: Advice, indent: str) -> str:
    action = f"{advice.action}:\n{indent}{advice.command}" if advice.command else advice.action
    return "".join(f" {part}" for part in (advice.detail, action) if part)


def _for_one_model(report: Findings) -> list[tuple[str, str, Advice]]:
    """Return each reading with its layers and its advice."""
    groups: dict[tuple[Reading, str], list[Measurement]] = {}
    for one in report.measurements:
        groups.setdefault((report.reading(one), one.kind), []).append(one)
    found: list[tuple[str, str, Advice]] = [
        (reading, layer_names(layers, report), WRITERS[reading](report, layers))
        for (reading, _), layers in groups.items()
    ]
    if report.facts.get("is_above_guessing") is False:
        meaning = "It is not clearly above guessing, so its ESS does not show what the task needs. Train it longer."
        found.append(("not learned", "the whole run", Advice(meaning)))
    if report.jacobians:
        meaning = "The Jacobian gives one figure for all channels. Compare it with other such totals, never with ESS."
        found.append(("total only", joined([one.layer for one in report.jacobians]), Advice(meaning)))
    return found


def _saturated(report: Findings, layers: list[Measurement]) -> Advice:
    detail = "A state of 1 is always full." if _state(layers) == 1 else ""
    return Advice("It fills its state, which may be what limits it.", detail, *_larger_state(report, layers))


def _collapsed(report: Findings, layers: list[Measurement]) -> Advice:
    meaning = "It uses little of its state: it forgets quickly, or these inputs need little."
    detail = f"No channel passes {number(peak_ess(layers))}."
    if report.facts.get("can_penalise") and layers[0].causal is not None and not _is_accurate(report):
        return Advice(meaning, detail, "If accuracy falls short, train it anew with", "trainer.decay_penalty=0.03")
    return Advice(meaning, detail, *_smaller_state(report, layers))


def _neither(report: Findings, layers: list[Measurement]) -> Advice:
    if _state(layers) < SMALL_STATE and not _is_accurate(report):
        meaning = "It uses part of its state, but a state this small can limit it all the same."
        return Advice(meaning, "", *_larger_state(report, layers))
    detail = f"Its busiest channel reaches {number(peak_ess(layers))}."
    return Advice("On average it uses part of its state.", detail, *_smaller_state(report, layers))


def _undecided(report: Findings, layers: list[Measurement]) -> Advice:
    inputs = max(4 * max(len(one.entropy) for one in layers), 16)
    meaning = "Its interval reaches across a threshold, or the sample is too small to give one."
    return Advice(meaning, "", "A larger sample narrows it", _again(report, inputs=inputs, seconds=120))


def _too_short(report: Findings, layers: list[Measurement]) -> Advice:
    meaning = (
        f"A reading needs {TOKENS_PER_STATE} tokens for each entry of the state on each side of a cut, "
        "and an ESS that has levelled off."
    )
    length = max(4 * TOKENS_PER_STATE * _state(layers), 2 * max(one.length for one in layers))
    if "run" in report.facts:
        return Advice(meaning, f"That needs a task with inputs of about {length} tokens.")
    return Advice(meaning, "", f"Take inputs of {length} tokens", _again(report, tokens=length))


def _no_fixed_state(report: Findings, layers: list[Measurement]) -> Advice:
    subject = GROWING.get(layers[0].kind, "A matrix that declares no state_size")
    meaning = f"{subject} keeps every token, so its memory is never full, and ESS may grow with the length."
    if "run" not in report.facts or layers[0].kind != "attention" or not _is_accurate(report):
        return Advice(meaning, _lowest_and_highest(layers))
    size = 2 ** math.ceil(math.log2(max(peak_ess(layers), 2)))
    action = "To try a recurrence whose state holds the ESS of its busiest head, train it anew with"
    return Advice(meaning, _lowest_and_highest(layers), action, f"mixer=gated_deltanet mixer.state_size={size}")


def _lowest_and_highest(layers: list[Measurement]) -> str:
    """Name the layers at the two ends, if their intervals lie apart."""
    by_layer = {one.layer: [other for other in layers if other.layer == one.layer] for one in layers}
    bounds = {name: max(interval([(one, one.entropy)]) for one in own) for name, own in by_layer.items()}
    means = {name: max(one.average("entropy") for one in own) for name, own in by_layer.items()}
    lowest, highest = min(means, key=lambda name: means[name]), max(means, key=lambda name: means[name])
    if not bounds[lowest][1] < bounds[highest][0]:
        return ""
    return (
        f"ESS is lowest in {lowest}, at {number(means[lowest])}, and highest in {highest}, at "
        f"{number(means[highest])}. That does not say which is easiest to replace."
    )


def _state(layers: list[Measurement]) -> int:
    return max(one.state_size or 0 for one in layers)


def _is_accurate(report: Findings) -> bool:
    return report.facts.get("accuracy", 0) >= HIGH_ACCURACY


def _larger_state(report: Findings, layers: list[Measurement]) -> tuple[str, str]:
    """Return the action and its command."""
    size, options = max(GROWTH * _state(layers), SMALL_STATE), report.facts.get("state_options", {})
    if settings := dict.fromkeys(f"{options[one.layer]}={size}" for one in layers if one.layer in options):
        return "If accuracy falls short, train it anew with", " ".join(settings)
    return f"If accuracy falls short, give it a state of {size} or more.", ""


def _smaller_state(report: Findings, layers: list[Measurement]) -> tuple[str, str]:
    """Return the action and its command, which are empty unless the run has accuracy to keep."""
    if "run" not in report.facts or layers[0].causal is None or not _is_accurate(report):
        return "", ""
    settings = [word for word in report.facts.get("command", [])[1:] if word.startswith(("plugins=", "task."))]
    return "To find how much state the accuracy needs", shlex.join(["zoo", "truncate", report.facts["run"], *settings])


def _again(report: Findings, **options: int) -> str:
    """Return the command that repeats the audit with these options."""
    if "command" not in report.facts:
        return (
            "ess.audit(model, more_inputs, seconds=120)" if "inputs" in options else "ess.audit(model, longer_inputs)"
        )
    words = [word for word in report.facts["command"] if word.partition("=")[0] not in options]
    return shlex.join(["zoo", "audit", *words, *(f"{key}={value}" for key, value in options.items())])


WRITERS: dict[str, Callable[[Findings, list[Measurement]], Advice]] = {
    "saturated": _saturated,
    "collapsed": _collapsed,
    "neither": _neither,
    "no fixed state": _no_fixed_state,
    "undecided": _undecided,
    "too short": _too_short,
    "no state": lambda report, layers: Advice("Nothing crosses a cut."),
}
