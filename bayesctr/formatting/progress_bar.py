"""Show the progress of a job as a bar on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from bayesctr_trainer.options import ProgressCallback

_STAGE_NAME_BY_UNIT = {"rows": "Reading", "sweeps": "Sampling"}
"""Label of the bar, by the unit in which a job reports its progress."""


@contextmanager
def show_progress_bar() -> Iterator[ProgressCallback]:
    """Show a progress bar during the `with` block, and yield the callback that updates it.

    The callback takes a unit such as "rows", the completed count, and the total count or None.
    If standard error is not a terminal, only the final state of the bar is written.
    """
    with Progress(
        TextColumn("{task.description}"),
        BarColumn(),
        TextColumn("{task.fields[count_text]}"),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        refresh_per_second=4,
    ) as progress_bar:
        task_id = progress_bar.add_task("Starting", total=None, count_text="")

        def update_bar(unit: str, completed_count: int, total_count: int | None) -> None:
            if total_count:
                count_text = f"{completed_count:,}/{total_count:,} {unit}"
            else:
                count_text = f"{completed_count:,} {unit}"
            # For a unit that is not in `_STAGE_NAME_BY_UNIT`, such as "trees", `total_count`
            # identifies the stage: it is None during hyperparameter tuning, and set in the final
            # fit.
            default_stage_name = "Fitting" if total_count else "Tuning"
            stage_name = _STAGE_NAME_BY_UNIT.get(unit, default_stage_name)
            progress_bar.update(
                task_id,
                description=stage_name,
                completed=completed_count,
                total=total_count,
                count_text=count_text,
            )

        try:
            yield update_bar
        except BaseException:
            progress_bar.remove_task(task_id)  # Leave only the error message on the screen.
            raise
