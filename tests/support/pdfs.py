"""Writes small PDFs by hand, so that a test knows exactly what is on each page."""

import zlib

A4 = (595, 842)


def stream(contents, entries=""):
    data = zlib.compress(contents.encode() if isinstance(contents, str) else contents, 1)
    return b"<<%b/Filter/FlateDecode/Length %d>>stream\n%b\nendstream" % (
        entries.encode(),
        len(data),
        data,
    )


def pdf(contents, size=A4, *, page="", objects=(), catalog="", trailer=""):
    """Returns a PDF with a page for each content stream. `objects` are numbered from 3."""
    first = 3 + len(objects)
    kids = " ".join(f"{first + 2 * n} 0 R" for n in range(len(contents)))
    bodies = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(contents)}>>",
        *objects,
    ]
    for n, content in enumerate(contents):
        box, number = f"/MediaBox[0 0 {size[0]} {size[1]}]", first + 2 * n + 1
        bodies += [f"<</Type/Page/Parent 2 0 R{box}/Contents {number} 0 R{page}>>", stream(content)]
    file, table = bytearray(b"%PDF-1.7\n"), "0000000000 65535 f \n"
    for number, body in enumerate(bodies, start=1):
        table += f"{len(file):010} 00000 n \n"
        file += b"%d 0 obj\n%b\nendobj\n" % (
            number,
            body.encode() if isinstance(body, str) else body,
        )
    count = len(bodies) + 1
    end = f"xref\n0 {count}\n{table}trailer\n<</Size {count}/Root 1 0 R{trailer}>>\n"
    return bytes(file) + f"{end}startxref\n{len(file)}\n%%EOF\n".encode()


def grey_pages(count, size=A4):
    """Returns a PDF whose page n, from 1, is all grey at `10 * n % 250`."""
    fill = f"g 0 0 {size[0]} {size[1]} re f"
    return pdf([f"{10 * n % 250 / 255:.5f} {fill}" for n in range(1, count + 1)], size)


def endless(depth=12):
    """Returns a tiny PDF whose one page draws 10 ** depth rectangles, through nested forms."""
    form = "/Subtype/Form/BBox[0 0 595 842]"
    forms = [
        stream("/X Do " * 10, f"{form}/Resources<</XObject<</X {4 + n} 0 R>>>>")
        for n in range(depth)
    ]
    objects = [*forms, stream("0 0 500 800 re f", form)]
    return pdf(["/X Do"], page="/Resources<</XObject<</X 3 0 R>>>>", objects=objects)


def scan(image, size=A4):
    """Returns a PDF whose one page is covered by an image object."""
    draw = f"{size[0]} 0 0 {size[1]} 0 0 cm /X Do"
    return pdf([draw], size, page="/Resources<</XObject<</X 3 0 R>>>>", objects=[image])
