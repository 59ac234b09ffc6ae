"""Rows are scored in parts that any number of workers can share."""

from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

import raymerge
from raymerge.evaluation import grading
from raymerge.evaluation.grading import PART_ROWS, EvalRequest, joined
from raymerge.runtime.local import LocalExecutor


@given(st.lists(st.integers(1, 3 * PART_ROWS), max_size=5))
def test_parts_hold_each_row_once_and_are_not_parted_again(counts):
    rows = {str(task): list(range(count)) for task, count in enumerate(counts)}
    shown = {task: list(map(str, some)) for task, some in list(rows.items())[::2]}
    parts = EvalRequest("validation", rows, shown).parts()
    assert joined(part.rows for part in parts) == rows
    assert joined(part.shown for part in parts) == shown
    assert all(sum(map(len, part.rows.values())) <= PART_ROWS for part in parts)
    assert all(part.parts() == [part] for part in parts)


def test_all_final_scores_are_asked_for_at_once_and_parts_change_none(
    text_job, tmp_path, monkeypatch
):
    whole = raymerge.merge(text_job, tmp_path / "whole")
    monkeypatch.setattr(grading, "PART_ROWS", 20)
    real = LocalExecutor.map
    with mock.patch.object(LocalExecutor, "map", autospec=True, side_effect=real) as spy:
        parted = raymerge.merge(text_job, tmp_path / "parted", overrides={"store": tmp_path / "s"})
    assert parted["scores"] == whole["scores"]
    requests = spy.call_args.args[2]
    # The merge, its anchor, the base and three experts.
    assert len({request.model for request in requests}) == 6
    assert max(sum(map(len, request.asked.rows.values())) for request in requests) <= 20
