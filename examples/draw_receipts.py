"""Draws receipts of invented shops, and lists each one's vendor, date and total in a CSV file.

    python examples/draw_receipts.py receipts [--pdf]

writes receipts/images/ (or receipts/pdfs/), receipts/train.csv and receipts/held_out.csv. No shop
is in both files. receipts/schema.json is the JSON Schema of an answer.
"""

import argparse
import csv
import datetime
import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SIDE = 512  # one tile of SmolVLM's
FIRST_HALVES = """Amber Birch Cedar Cloud Copper Dune Ember Fern Flint Frost Hazel Iron Lark Maple
Mint Moss Oak Pebble Pine Plum Reed River Slate Thistle Willow""".split()  # noqa: SIM905
SECOND_HALVES = "bay bend cove crest gate glen grove harbor hollow lane nook peak quay way".split()  # noqa: SIM905
TRADES = {
    "Bakery": ["Rye loaf", "Croissant", "Bagel", "Apple pie", "Muffin"],
    "Books": ["Atlas", "Notebook", "Paperback", "Bookmark", "Calendar"],
    "Cafe": ["Espresso", "Green tea", "Sandwich", "Soup", "Lemonade"],
    "Garden": ["Seeds", "Clay pot", "Compost", "Trowel", "Twine"],
    "Grocery": ["Milk", "Rice", "Tomatoes", "Olive oil", "Eggs"],
    "Hardware": ["Screws", "Hammer", "Paint", "Tape", "Hinge"],
}
DATE_FORMATS = ["%Y-%m-%d", "%d/%m/%Y", "%d.%m.%Y", "%d %b %Y", "%b %d, %Y"]
SCHEMA = {
    "type": "object",
    "properties": {
        "vendor": {"type": "string", "maxLength": 40},
        "date": {"type": "string", "maxLength": 20},
        "total": {"type": "string", "pattern": "^[0-9]{1,6}[.][0-9]{2}$"},
    },
    "required": ["vendor", "date", "total"],
    "additionalProperties": False,
}
# A scanner's PDF holds the same JPEG. Without dates, one seed gives the same bytes.
SAVE_OPTIONS = {"quality": 90, "resolution": 144, "creationDate": None, "modDate": None}

Line = tuple[str, str]  # the text on the left and on the right


@dataclass(frozen=True)
class Receipt:
    vendor: str
    date: str  # as printed
    total: str
    lines: list[Line]  # all that is below the vendor's name


def invent(place: str, rng: random.Random) -> Receipt:
    """The total hides among other amounts, and on some receipts the date has a rival."""
    trade = rng.choice(list(TRADES))
    day = datetime.date(2021, 1, 1) + datetime.timedelta(rng.randrange(5 * 365))
    date_format, currency = rng.choice(DATE_FORMATS), rng.choice(["", "$"])

    def amount(cents: int) -> str:
        return f"{currency}{cents / 100:.2f}"

    prices = {item: rng.randint(90, 3500) for item in rng.sample(TRADES[trade], rng.randint(1, 4))}
    subtotal = sum(prices.values())
    tax = round(subtotal * rng.choice([0.05, 0.08, 0.2]))
    total = subtotal + tax
    lines = [(item, amount(price)) for item, price in prices.items()]
    lines += [("Subtotal", amount(subtotal)), (rng.choice(["Tax", "VAT"]), amount(tax))]
    lines.append((rng.choice(["Total", "TOTAL", "Amount due", "To pay"]), amount(total)))
    if rng.random() < 0.6:
        cash = (total // 1000 + rng.randint(1, 2)) * 1000
        lines += [("Cash", amount(cash)), ("Change", amount(cash - total))]

    date = day.strftime(date_format)
    dated = rng.choice([("Date", date), (date, f"No. {rng.randint(100, 9999)}")])
    lines.insert(rng.choice([0, len(lines)]), dated)
    if rng.random() < 0.3:
        lines.append(("Return by", (day + datetime.timedelta(30)).strftime(date_format)))
    return Receipt(f"{place} {trade}", date, f"{total / 100:.2f}", lines)


def draw(receipt: Receipt, rng: random.Random) -> Image.Image:
    size, margin, width = rng.randint(21, 25), rng.randint(14, 28), rng.randint(400, 470)
    spacing, top = size + rng.randint(5, 8), 74
    paper = Image.new(
        "RGB", (width, top + spacing * len(receipt.lines) + 14), _shade(rng, 235, 255)
    )
    pen, ink = ImageDraw.Draw(paper), _shade(rng, 0, 50)

    x, anchor = rng.choice([(margin, "la"), (width // 2, "ma")])
    pen.text((x, 16), receipt.vendor, ink, ImageFont.load_default(size + 4), anchor)
    if rng.random() < 0.7:
        pen.line([(margin, top - 12), (width - margin, top - 12)], ink, rng.randint(1, 3))
    font = ImageFont.load_default(size)
    for row, (left, right) in enumerate(receipt.lines):
        pen.text((margin, top + row * spacing), left, ink, font)
        pen.text((width - margin, top + row * spacing), right, ink, font, "ra")

    paper = paper.convert("RGBA").rotate(rng.uniform(-2, 2), Image.Resampling.BICUBIC, expand=True)
    table = Image.new("RGB", (SIDE, SIDE), _shade(rng, 70, 170))
    corner = (rng.randint(0, SIDE - paper.width), rng.randint(0, SIDE - paper.height))
    table.paste(paper, corner, paper)
    return table


def _shade(rng: random.Random, darkest: int, lightest: int) -> tuple[int, ...]:
    return tuple(rng.randint(darkest, lightest) for _ in range(3))


def write(table_file: Path, count: int, places: list[str], rng: random.Random, pdf: bool) -> None:
    column, suffix = ("pdf", "pdf") if pdf else ("image", "jpg")
    (table_file.parent / f"{column}s").mkdir(parents=True, exist_ok=True)
    with table_file.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow([column, "vendor", "date", "total"])
        for number in range(count):
            receipt = invent(rng.choice(places), rng)
            name = f"{column}s/{table_file.stem}_{number:04}.{suffix}"
            draw(receipt, rng).save(table_file.parent / name, **SAVE_OPTIONS)
            table.writerow([name, receipt.vendor, receipt.date, receipt.total])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=200, help="receipts to train on")
    parser.add_argument("--held-out", type=int, default=40, help="receipts to score on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pdf", action="store_true", help="save PDFs instead of JPEGs")
    args = parser.parse_args()

    places = ["".join(halves) for halves in itertools.product(FIRST_HALVES, SECOND_HALVES)]
    random.Random(args.seed).shuffle(places)
    cut = len(places) // 5
    # Each file has its own generator, so that the size of one does not change the other.
    train_rng, held_out_rng = (random.Random(f"{name} {args.seed}") for name in ("train", "held"))
    write(args.folder / "train.csv", args.train, places[cut:], train_rng, args.pdf)
    write(args.folder / "held_out.csv", args.held_out, places[:cut], held_out_rng, args.pdf)
    (args.folder / "schema.json").write_text(json.dumps(SCHEMA, indent=2) + "\n")
    print(f"Drew {args.train} + {args.held_out} receipts in {args.folder}")


if __name__ == "__main__":
    main()
