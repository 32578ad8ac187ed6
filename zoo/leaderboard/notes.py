"""Write the captions and notes that say how to read a board's tables."""

from zoo.leaderboard.cells import examples_at
from zoo.leaderboard.ranking import LATE_SHARE, PARAMETER_MATCH
from zoo.leaderboard.records import Board, Summary
from zoo.leaderboard.tables import by_task, row, shows_cost
from zoo.utils.formatting import counted, duration

MARKS = {
    "°": "a seed was still at guessing when it met the cap",
    "†": "the chosen learning rate is at an end of the grid, so a better one may lie beyond",
    "‡": f"more than {PARAMETER_MATCH:.0%} from the median parameter count of the mixers other than identity. "
    "Rows with their own init are compared among themselves",
    "*": "ESS was measured within windows",
}
RISING = {
    "converge": "still rising: a seed ended before it levelled off, so the cell is not ranked. "
    "A higher trainer.max_steps extends the runs that met the cap",
    "fixed": "still rising: validation gained over a point (less above 90%), or 2% of an error, "
    f"after {LATE_SHARE:.0%} of the steps",
}


def length_caption(cells: list[Summary]) -> str:
    longest = max((length for cell in cells for length in cell.by_length), default=1)
    examples = counted(min(examples_at(longest), max(cell.examples for cell in cells)), "example")
    return f"Test score by length, with no more training. At {longest:,}, a seed has {examples}."


def _span(numbers: list[int]) -> str:
    """Write one number, or the range of several: by default, a pretrained row has a budget of its own."""
    least, most = min(numbers), max(numbers)
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"


def caption(cells: list[Summary]) -> str:
    first = cells[0]
    text = f"{_span([cell.steps for cell in cells])} steps of {_span([cell.batch_size for cell in cells])} examples."
    if first.converges:
        text = f"At most {text}"
    if first.target is not None:
        text += f" The target is {first.chosen_by.show(first.target)} on validation."
    if first.scores:
        unit = " in %" if first.primary.is_share else ""
        text += f" Test {first.metric}{unit}, on {first.examples:,} examples."
    if first.guessing is not None:
        text += f" Guessing scores {first.primary.show(first.guessing)}."
    if first.converges and first.validation_examples:
        text += f" Rates, stops and weights are chosen on {first.validation_examples:,} validation examples."
    if first.chosen_by is not first.primary:
        text += f" Validation goes by {first.chosen_by.name}."
    return text


def problems(cells: list[Summary]) -> list[str]:
    return [
        f"{cell.mixer}, {problem}: {message}"
        for cell in cells
        for problem, message in (
            (cell.status, cell.message),
            ("no ESS", cell.audit_note),
            ("no score by length", cell.length_note),
            ("no speed", cell.speed.message),
        )
        if message
    ]


def own_notes(board: Board) -> list[str]:
    """Return the suite's own notes, and the one that `note=` gave."""
    return [note for note in (*board.suite.notes, board.suite.note) if note]


def notes(board: Board, *, in_full: bool = True) -> list[str]:
    """Return the notes that say how to read the tables, with or without the columns that a terminal leaves out."""
    suite, cells = board.suite, board.cells
    lrs, seeds = (", ".join(f"{n:g}" for n in numbers) for numbers in (suite.lrs, suite.seeds))
    widened = ", or beyond if the best is at an end" if suite.budget == "converge" and len(suite.lrs) > 2 else ""
    tuning = f"Its learning rate is the best on validation of {lrs}{widened}, tried on a separate seed."
    is_tuned = len(suite.lrs) > 1 and not all(cell.pretrained_lrs for cell in cells)
    has_one_budget = all(len({cell.steps for cell in own}) == 1 for own in by_task(board).values())
    fixed = "the same number of steps" if has_one_budget else "the steps that zoo train would give it"
    marks = {"↗": RISING[suite.budget]} | MARKS
    shown = " ".join(entry.text for cell in cells for name, entry in row(cell).items() if name != "mixer")
    trained = "; ".join(sorted({name for cell in cells for name in cell.hardware}))
    timed = "; ".join(sorted({cell.speed.hardware for cell in cells if cell.speed.hardware}))
    to_target = 'In parentheses, and under "to target", are' if in_full else 'Under "to target" are'
    lines = [
        f"A cell is the mean ± standard deviation over the seeds ({seeds}). " + (tuning if is_tuned else ""),
        _pretrained_note(cells),
        "A run stops when it has levelled off, or solved its task. Cells that solved it share a rank."
        if suite.budget == "converge"
        else f"Every run takes {fixed}.",
        f"{to_target} the mean steps to the target, if every seed got there. Seconds are those of these steps."
        if any(cell.target for cell in cells)
        else "",
        "Seconds are those of a run's training steps." if any(map(shows_cost, cells)) else "",
        "The suite skips some cells for their cost. skip=null trains them."
        if any(cell.status == "skipped" for cell in cells)
        else "",
        "A rank is the range that the noise allows, by Welch's test at 95% with the test set's own noise. "
        "Bold is clearly better than all others."
        if len(suite.seeds) > 1
        else "One seed shows no noise, so nothing is ranked.",
        'ESS is the effective state-size per channel, from past to future. "Used" is its share of what the layer '
        "could hold, averaged over positions.",
        '"ESS back" is from future to past. TSS is what the layer could hold. "Peak MiB" is the memory of a step.'
        if in_full
        else "",
        "State bytes are what the model keeps after one example, in float32. Short conv is the taps of the "
        "convolution in each block, and of the mixer's own."
        if any(cell.short_conv for cell in cells)
        else "",
        *(f"{mark} {meaning}." for mark, meaning in marks.items() if mark in shown),
        trained and f"These runs, new and stored, took {duration(sum(cell.seconds for cell in cells))} on {trained}.",
        timed and f"Speed is that of a training step, with the mixers taking turns on {timed}.",
        *own_notes(board),
    ]
    return [line.strip() for line in lines if line]


def _pretrained_note(cells: list[Summary]) -> str:
    if not (pretrained := [cell for cell in cells if cell.pretrained_lrs]):
        return ""
    is_tuned = any(len(cell.pretrained_lrs or ()) > 1 for cell in pretrained)
    rate = "the best on validation of pretrained_lrs" if is_tuned else "not tuned"
    names = ", ".join(dict.fromkeys(cell.mixer for cell in pretrained))
    return f"Pretrained: {names}. Their learning rate is {rate}, and tokens/s counts each one's own tokens."
