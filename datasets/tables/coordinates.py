"""Recognizes the common column names of a box or of landmarks that have one coordinate per column."""

import re
from collections.abc import Iterator, Sequence
from itertools import product

BOX_PREFIXES = (
    *("", "box", "bbox", "bb", "boundingbox", "rect", "roi", "region", "head"),
    *("face", "facebox", "facebbox", "facerect", "facerectangle", "facialarea"),
)
CORNER_COLUMN_NAMES = (
    "xmin ymin xmax ymax",
    "minx miny maxx maxy",
    "left top right bottom",
    "x0 y0 x1 y1",
    "x1 y1 x2 y2",
    "x y x2 y2",
    "l t r b",
    "startx starty endx endy",
    "xstart ystart xend yend",
    "xtl ytl xbr ybr",
    "xleft ytop xright ybottom",
    "topleftx toplefty bottomrightx bottomrighty",
)
SIZE_COLUMN_NAMES = tuple(
    f"{corner} {size}"
    for corner in ("x y", "left top", "xmin ymin", "x0 y0", "x1 y1")
    for size in ("w h", "width height")
)
CENTER_COLUMN_NAMES = tuple(
    f"{center} {size}"
    for center in ("cx cy", "xc yc", "centerx centery", "centrex centrey")
    for size in ("w h", "width height")
)
_BOX_COMPONENT_PATTERN = re.compile(
    r"(b?box|facebox|face|rect|roi)(c?[xy]|left|top)(\d|min|max)?|[xy](min|max|center|centre)|b?box\d"
)
_BOX_COLUMN_PATTERN = re.compile(
    r"(face)?(bounding|b)?box(cxcywh|yx)|face(location|rect|rectangle)|facialarea|regionshape.*"
)
POINT_PREFIXES = ("", "landmark", "landmarks", "lm", "kp", "kps", "keypoint", "point", "p")
POINT_NAMES = tuple(
    (*eyes, nose, *mouth)
    for eyes in (("lefteye", "righteye"), ("eyeleft", "eyeright"), ("leye", "reye"), ("le", "re"))
    for nose in ("nose", "nosetip")
    for mouth in (("leftmouth", "rightmouth"), ("mouthleft", "mouthright"), ("lmouth", "rmouth"), ("lm", "rm"))
)


def _list_box_column_names(spellings: Sequence[str]) -> list[tuple[str, ...]]:
    return [tuple(prefix + name for name in spelling.split()) for prefix, spelling in product(BOX_PREFIXES, spellings)]


def _list_xywh_column_names() -> list[tuple[str, ...]]:
    """Return the spellings with a prefixed size first: where those exist, an unprefixed `width` is the image's."""
    size_prefixed_names = [
        (*names[:2], *(prefix + name for name in names[2:]))
        for prefix, names in product(BOX_PREFIXES[1:], map(str.split, SIZE_COLUMN_NAMES))
    ]
    unprefixed_count = len(SIZE_COLUMN_NAMES)
    uniform_names = _list_box_column_names(SIZE_COLUMN_NAMES)
    return [*uniform_names[unprefixed_count:], *size_prefixed_names, *uniform_names[:unprefixed_count]]


def _iter_landmark_column_names() -> Iterator[tuple[str, ...]]:
    for names in POINT_NAMES:
        yield tuple(name + axis for name in names for axis in "xy")
        yield tuple(axis + name for name in names for axis in "xy")
    for prefix, first_index in product(POINT_PREFIXES, (0, 1)):
        yield tuple(f"{prefix}{axis}{index}" for index in range(first_index, first_index + 5) for axis in "xy")
        yield tuple(f"{prefix}{index}{axis}" for index in range(first_index, first_index + 5) for axis in "xy")


# Maps each column key to its known tuples of column names, in order of precedence.
COORDINATE_COLUMN_NAMES = {
    "landmarks": list(_iter_landmark_column_names()),
    "box": _list_box_column_names(CORNER_COLUMN_NAMES),
    "box_xywh": _list_xywh_column_names(),
}


def find_coordinate_columns(column_names: Sequence[str], key: str) -> list[int] | None:
    """Return the indices of the columns that together give `key`. `column_names` are lowercase, without punctuation."""
    available_names = set(column_names)
    for names in COORDINATE_COLUMN_NAMES[key]:
        if available_names.issuperset(names) and not _is_part_of_longer_series(names, available_names):
            indices = [column_names.index(name) for name in names]
            # An unprefixed `width` column before the corner's columns may be the image's width.
            if names[2] != "width" or indices[0] < indices[2]:
                return indices
    return None


def find_unknown_box_columns(column_names: Sequence[str]) -> list[str]:
    """Return the `column_names` that appear to define a box. Pass those that `find_coordinate_columns` left unused."""
    component_names = [name for name in column_names if _BOX_COMPONENT_PATTERN.fullmatch(name)]
    if len(component_names) > 1:
        return component_names
    available_names = set(column_names)
    for base_names in map(str.split, (*CORNER_COLUMN_NAMES, *SIZE_COLUMN_NAMES, *CENTER_COLUMN_NAMES, "x y dx dy")):
        for column_name in column_names:
            if base_names[0] not in column_name:
                continue
            prefix, _, suffix = column_name.rpartition(base_names[0])
            names = [prefix + base_name + suffix for base_name in base_names]
            if available_names.issuperset(names) and not _is_part_of_longer_series(names, available_names):
                return names
    return [name for name in column_names if _BOX_COLUMN_PATTERN.fullmatch(name)]


def get_box_format(bracketed_text: str) -> str:
    """Return the box format that a column name's `bracketed_text` declares, or "" for left, top, right, bottom."""
    if re.search(r"c[xy]|[xy]_?c|cent[er]|yolo", bracketed_text):
        return "cxcywh"
    if re.match(r".\s*(y|top)", bracketed_text):
        return "yx"
    return "xywh" if re.search(r"w(idth)?\W*h(eight)?\s*.$|coco", bracketed_text) else ""


def _is_part_of_longer_series(names: Sequence[str], available_names: set[str]) -> bool:
    """Return whether the numbered `names` belong to a longer series, such as x1 to x68.

    The first points of such a series are neither a box nor the five landmarks.
    """
    digits = [int(character) for character in "".join(names) if character.isdigit()]
    if len(digits) < len(names):
        return False
    previous_name = names[0].replace(str(digits[0]), str(digits[0] - 1))
    next_name = names[-1].replace(str(digits[-1]), str(digits[-1] + 1))
    return previous_name in available_names or next_name in available_names
