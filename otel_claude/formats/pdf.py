"""How many pages a PDF has, or more.

A PDF library would take longer than the call may wait, and would log pieces of a damaged file. Counting needs only
the page objects, which are either in plain view or inside compressed object streams.
"""

from __future__ import annotations

import binascii
import re
import zlib
from itertools import islice

MOST_PAGES = 600
"""The API rejects a request with more."""
_BYTES_A_PAGE = 2000  # a page of plain text, for a file that cannot be read
_MOST_INFLATED = 16 << 20
_PAGE = re.compile(rb"/Type\s*+/Page\b")
_STREAM = re.compile(rb"stream\r?\n")
_STEP = 4096


def count_pages(base64: str) -> int:
    try:
        pdf = binascii.a2b_base64(base64)
    except ValueError:
        return 1
    pages, by_size = _page_marks(pdf), 1 + len(pdf) // _BYTES_A_PAGE
    try:
        pages += _page_marks(_compressed_objects(pdf))
    except zlib.error:  # encrypted, damaged, or compressed in another way
        pages = max(pages, by_size)
    return min(pages or by_size, MOST_PAGES)


def _page_marks(objects: bytes | bytearray) -> int:
    return len(list(islice(_PAGE.finditer(objects), MOST_PAGES)))


def _compressed_objects(pdf: bytes) -> bytearray:
    objects, at = bytearray(), 0
    while (at := pdf.find(b"/ObjStm", at)) >= 0 and (match := _STREAM.search(pdf, at)):
        inflater, at = zlib.decompressobj(), match.end()
        while not inflater.eof:
            if at >= len(pdf) or len(objects) > _MOST_INFLATED:
                raise zlib.error("the stream does not end")
            objects += inflater.decompress(pdf[at : at + _STEP])
            at += _STEP
        at = min(at, len(pdf)) - len(inflater.unused_data)
    return objects
