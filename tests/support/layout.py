"""What a browser shows of a report: whether its links work, and whether all of it can be read."""

import html
import re
from itertools import combinations
from urllib.parse import urldefrag

# A4 is what the pages' margins of 15 mm leave of it, at 96 pixels to the inch.
SIZES = {"phone": (390, 844, "screen"), "wall": (1920, 1080, "screen"), "A4": (680, 1009, "print")}
SMALLEST_TEXT = 8  # pixels

# Text is cut off if it leaves the window or its own cell, or an element that clips or scrolls.
_CUT_OFF = """(() => {
  document.querySelectorAll("details").forEach(details => details.open = true);
  const found = [], root = document.documentElement;
  if (root.scrollWidth > root.clientWidth) found.push(`the page is ${root.scrollWidth} px wide`);
  for (const element of document.querySelectorAll("main *")) {
    const box = element.getBoundingClientRect(), style = getComputedStyle(element);
    const name = `<${element.localName}> ${element.textContent.trim().slice(0, 40)}`;
    if (!box.width) continue;
    if (box.left < 0 || box.right > root.clientWidth + 0.5) found.push(`${name} leaves the window`);
    if (element.clientWidth && element.scrollWidth > element.clientWidth + 1)
      found.push(`${name} is wider than its box`);
    if (parseFloat(style.fontSize) < 9) found.push(`${name} has a font of ${style.fontSize}`);
    if (matchMedia("print").matches && style.breakInside == "avoid" && box.height > innerHeight)
      found.push(`${name} is higher than a sheet`);
  }
  return found;
})()"""
_IMAGES = """[...document.images].map(image => [
  image.src.length,
  Math.min(image.width, image.height * image.naturalWidth / image.naturalHeight),
])"""
_BOXES = """[...document.querySelectorAll(%r)].map(element => {
  const {left, top, right, bottom} = element.getBoundingClientRect();
  return [element.innerHTML.match(/<!-- (.*) -->/)?.[1], left, top, right, bottom];
})"""
_TEXTS, _MARKERS = "g[id^=text_]", "g[id^=axes_] > g[id^=line2d_] use"


def text_of(page):
    """Return a page's words, with single spaces between them."""
    body = page.read_text().partition("<body>")[2].replace("</th>", " ").replace("</td>", " ")
    return " ".join(html.unescape(re.sub("<[^>]*>", "", body)).split())


def faults(tab, page):
    """List all that is wrong with the `report.html` at this path, at each size."""
    # A plot's SVG file has the same layout as the PNG in the page, and can be measured.
    plots = {
        _length_as_url(svg.with_suffix(".png")): svg for svg in page.parent.glob("plots/*.svg")
    }
    found = [f"{svg.name}: {fault}" for svg in plots.values() for fault in _crowding(tab, svg)]
    for name, size in SIZES.items():
        tab.open(page.as_uri(), *size)
        found += [f"{name}: {fault}" for fault in tab.evaluate(_CUT_OFF)]
        for length, width in tab.evaluate(_IMAGES):
            pixels = (width or 0) * _smallest_text(plots[length])
            if pixels < SMALLEST_TEXT:
                found.append(f"{name}: {plots[length].name} has text of {pixels:.1f} px")
    return found


def links(tab, page):
    """Follow each link, and return the other pages that they lead to."""
    tab.open(page.as_uri())
    targets = tab.evaluate("[...document.links].map(link => link.href)")
    assert targets
    for target in targets:
        tab.open(target)
        anchor = urldefrag(target).fragment
        assert tab.evaluate(f"!!document.querySelector({'#' + anchor if anchor else 'h1'!r})"), (
            target
        )
    return {urldefrag(target).url for target in targets} - {page.as_uri()}


def _length_as_url(png):
    return len("data:image/png;base64,") + 4 * -(-png.stat().st_size // 3)


def _smallest_text(svg):
    """Return its size, over the plot's width."""
    text = svg.read_text()
    scales = re.findall(r"-->\s*<g [^>]*scale\(([\d.]+) -", text)
    return 100 * min(map(float, scales)) / float(re.search(r'width="([\d.]+)pt"', text)[1])


def _crowding(tab, svg):
    tab.open(svg.as_uri())
    texts, markers = (tab.evaluate(_BOXES % selector) for selector in (_TEXTS, _MARKERS))
    _, left, top, right, bottom = tab.evaluate(_BOXES % "svg")[0]
    for text, *box in texts:
        if box[0] < left or box[1] < top or box[2] > right or box[3] > bottom:
            yield f"{text!r} leaves the plot"
        if any(_overlap(box, marker) for _, *marker in markers):
            yield f"{text!r} is on a marker"
    for (first, *a), (second, *b) in combinations(texts, 2):
        if _overlap(a, b):
            yield f"{first!r} is on {second!r}"


def _overlap(a, b):
    return min(a[2], b[2]) > max(a[0], b[0]) and min(a[3], b[3]) > max(a[1], b[1])
