from pathlib import Path

from tidegate import testing

PROJECT = Path(__file__).parent


def upload(content):
    return testing.run_flow("import_parcels", PROJECT, files={"upload": ("sheet.csv", content)})


def test_a_sheet_is_imported():
    assert upload((PROJECT / "parcels.csv").read_bytes()).log[-1] == "Imported 2 parcels for DHL"


def test_a_number_that_a_spreadsheet_has_spoilt_is_refused():
    assert "line 2" in str(upload(b"order;parcel\n1001;3,4E+17\n").error)
