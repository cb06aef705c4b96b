"""Receive the events of the training and publishing workflows, and print them.

These workflows run for minutes, so they report each step to a listener when it happens, and print
nothing themselves.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TextIO, override

from bayesctr.formatting import summaries
from bayesctr.formatting.progress_bar import show_progress_bar
from bayesctr_common.errors import InputError
from bayesctr_featurestore.spec_inference.resolver import ResolvedSpec
from bayesctr_model.model import Model
from bayesctr_trainer.options import ProgressCallback


class WorkflowListener:
    """Listener that ignores every event. Subclasses override the events that they report."""

    def track_progress(self) -> AbstractContextManager[ProgressCallback]:
        """Return a context manager that yields the progress callback for fitting one model.

        The callback receives a unit such as "sweeps", the completed count, and the total or None.
        """
        return nullcontext(lambda _unit, _completed_count, _total_count: None)

    def on_spec_resolved(self, resolved_spec: ResolvedSpec) -> None:
        """Handle the choice of the features, before training starts.

        Args:
            resolved_spec: The feature spec, and the columns that were excluded from it.
        """

    def on_rows_held_out(self, end_offset: int) -> None:
        """Handle the reservation of the newest archived rows for validation instead of training.

        Args:
            end_offset: Join offset of the last training row: the time at which the learner labeled
                it, in microseconds since 1970.
        """

    def on_model_trained(self, model: Model, resumed_sweep_count: int) -> None:
        """Handle the end of training.

        Args:
            model: The trained model.
            resumed_sweep_count: Number of sweeps that were restored from a checkpoint.
        """

    def on_model_saved(self, path: Path) -> None:
        """Handle the writing of the model file.

        Args:
            path: Path of the file.
        """

    def on_baseline_unreadable(self, error: InputError) -> None:
        """Handle a corrupt live model. The validation gate then has no baseline, and is skipped.

        Args:
            error: The error that loading the live model raised.
        """

    def on_version_published(self, version: int, model: Model, gate_message: str) -> None:
        """Handle a new version that the validation gate did not reject, before it becomes live.

        Args:
            version: Version number of the model in the registry.
            model: The published model.
            gate_message: Result of the validation gate, or a note that `--force` skipped it. Empty
                if it was skipped because there was no readable live model.
        """

    def on_activation_pending(self) -> None:
        """Handle a timeout of the wait for a published version to become live.

        The version becomes live later, when the learner has replayed the archived feedback.
        """


class ConsoleListener(WorkflowListener):
    """Listener that prints results to `output`.

    Progress, warnings and the result of the validation gate go to standard error.
    """

    def __init__(self, output: TextIO | None = None) -> None:
        """Create the listener.

        Args:
            output: Stream for the results. By default, standard output.
        """
        self._output = output

    @override
    def track_progress(self) -> AbstractContextManager[ProgressCallback]:
        return show_progress_bar()

    @override
    def on_spec_resolved(self, resolved_spec: ResolvedSpec) -> None:
        self._print_result(summaries.format_resolved_spec(resolved_spec))

    @override
    def on_rows_held_out(self, end_offset: int) -> None:
        self._print_result(summaries.format_held_out_rows(end_offset))

    @override
    def on_model_trained(self, model: Model, resumed_sweep_count: int) -> None:
        self._print_result(summaries.format_training_summary(model, resumed_sweep_count))

    @override
    def on_model_saved(self, path: Path) -> None:
        self._print_result(f"Saved {path}")

    @override
    def on_baseline_unreadable(self, error: InputError) -> None:
        print(f"The validation gate cannot load the live model. {error}", file=sys.stderr)

    @override
    def on_version_published(self, version: int, model: Model, gate_message: str) -> None:
        self._print_result(f"Published version {version}")
        print(f"{gate_message} {summaries.format_catch_up_note(model)}".strip(), file=sys.stderr)

    @override
    def on_activation_pending(self) -> None:
        self._print_result(
            "The version becomes live after the feedback is replayed. See `bayesctr models`."
        )

    def _print_result(self, text: str) -> None:
        print(text, file=self._output, flush=True)
