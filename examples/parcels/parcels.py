"""Reads a sheet with the columns `order` and `parcel`, as a spreadsheet saves it."""

import csv
import re

from tidegate import Context

COLUMNS = ("order", "parcel")


def import_sheet(ctx: Context) -> None:
    sheet = ctx.variables["sheet"]
    try:
        parcels = list(read(sheet.read_text("utf-8-sig").splitlines()))
    except UnicodeDecodeError:
        raise ValueError(f"{sheet.name} is not UTF-8; save it as CSV UTF-8") from None
    # Only now, so that a sheet with a bad line imports nothing.
    for order, parcel in parcels:
        ctx.log(f"Order {order} is in parcel {parcel}")
    ctx.log(f"Imported {len(parcels)} parcels for {ctx.variables['carrier']}")


def read(lines: list[str]):
    start, delimiter, columns = find_header(lines)
    for number, row in enumerate(csv.reader(lines[start:], delimiter=delimiter), start + 1):
        cells = [cell.strip() for cell in row]
        if not any(cells):
            continue
        values = [cells[column] if column < len(cells) else "" for column in columns]
        # A spreadsheet turns a long number into 3.4E+17, and its digits are then gone.
        if not all(re.fullmatch(r"[A-Za-z0-9-]+", value) for value in values):
            raise ValueError(f"line {number}: {values} are not an order and a parcel number")
        yield values


def find_header(lines: list[str]) -> tuple[int, str, list[int]]:
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t":
            names = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter))]
            if set(COLUMNS) <= set(names):
                return number, delimiter, [names.index(column) for column in COLUMNS]
    raise ValueError("no line names the columns order and parcel")
