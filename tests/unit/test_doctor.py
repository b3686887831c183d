"""The doctor's findings about the machine."""

import shutil

import pytest

from tidegate_gateway.api.doctor import low_disk


@pytest.mark.parametrize(("free", "found"), [(1023, ["problem"]), (1024, [])])
def test_the_doctor_names_a_disk_with_under_a_gibibyte_free(monkeypatch, tmp_path, free, found):
    disk = shutil.disk_usage(tmp_path)._replace(free=free << 20)
    monkeypatch.setattr(shutil, "disk_usage", {tmp_path: disk}.get)
    said = [(finding.level, finding.what) for finding in low_disk(tmp_path)]
    assert said == [(level, f"only {free} MiB are free for {tmp_path}") for level in found]
