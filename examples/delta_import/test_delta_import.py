import os
import shutil
from datetime import UTC, datetime
from pathlib import Path

from tidegate import testing

PROJECT = Path(__file__).parent


def test_only_files_within_the_window_are_imported(tmp_path):
    project = shutil.copytree(
        PROJECT, tmp_path / "project", ignore=shutil.ignore_patterns(".*", "inbox")
    )
    (project / "inbox").mkdir()
    days = {day: datetime(2026, 3, day, tzinfo=UTC) for day in range(1, 6)}
    for day in (1, 3, 5):
        (file := project / "inbox" / f"day{day}.csv").touch()
        os.utime(file, (0, days[day].timestamp()))
    run = testing.run_flow("nightly_import", project, last_runtime=days[2], actual_runtime=days[4])
    assert run.log[:-1] == ["Importing day3.csv"]
