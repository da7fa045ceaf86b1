"""The kinds that read published face photo data sets. Most are `Pattern` or `Table` with fixed settings."""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np

from ...schemas.errors import AgelineError
from ...schemas.reasons import Reason, Rejected
from ...schemas.record import Hint, Label, RetrievalRole, Split, VerificationPairRole
from ..file_types import normalize_file_name
from ..tables.dates import DateRange, create_label_from_dates
from ..tables.formats import check_table_size, decode_text
from ..tables.labels import create_unknown_age_label, parse_person_fields
from .base import About, Entry, Kind, get_stem, read_matlab
from .official_splits import find_split_in_name
from .pattern import Pattern
from .table import Table, normalize_table_path
from .text_labels import TextLabelKind

NON_COMMERCIAL_TERMS = "Non-commercial research only"
SEE_HOMEPAGE_TERMS = "Research use; its page has the terms"
CACD_METADATA_FILE = "celebrity2000_meta.mat"
CACD_VS_FOLD_COUNT = 10
CACD_VS_PAIRS_PER_FOLD = 400
IMDB_WIKI_FIELDS = ("full_path", "dob", "photo_taken", "gender", "name", "face_score", "second_face_score")
MEGAAGE_NAMES_SUFFIX = "_name.txt"
DATENUM_OFFSET_DAYS = 366  # A MATLAB datenum minus this offset is a Python date ordinal.
_PAIR_NAME_PATTERN = re.compile(r"([0-3]\d{3})_[01]")


class Adience(Table):
    about = About(
        "Adience",
        "Eidinger, Enbar and Hassner, Age and Gender Estimation of Unfiltered Faces, IEEE TIFS 2014",
        SEE_HOMEPAGE_TERMS,
        "https://talhassner.github.io/home/projects/Adience/Adience-data.html",
    )
    defaults = {
        "labels": "fold_?_data.txt",
        "columns": {"file": "faces/{user_id}/coarse_tilt_aligned_face.{face_id}.{original_image}", "person": "face_id"},
        "codes": {"gender": {"u": ""}},
        "centred": True,
    }

    def get_origin(self, cells: Mapping[str, str]) -> str:
        """Return the photo's path in `faces/`, or else in `aligned/`. Both archives share the same tables."""
        path = super().get_origin(cells)
        aligned_path = re.sub(r"^faces/(.+)/coarse_tilt_aligned_face", r"aligned/\1/landmark_aligned_face", path)
        for candidate in (path, aligned_path):
            if self.files.has_file(self.resolve_path(cells["table"], candidate)):
                return candidate
        return path


class Afad(Pattern):
    about = About(
        "AFAD",
        "Niu, Zhou, Wang, Gao and Hua, Ordinal Regression with Multiple Output CNN for Age Estimation, CVPR 2016",
        SEE_HOMEPAGE_TERMS,
        "https://afad-dataset.github.io/",
    )
    defaults = {
        "pattern": "{age}/{gender}/#-#",
        "codes": {"gender": {"111": "male", "112": "female"}},
        "centred": True,
    }

    def fits(self) -> bool:
        return super().fits() and any(entry.cells.get("gender") in ("111", "112") for entry in self.sample_entries())

    def get_group_key(self, entry: Entry) -> str:
        """Return the album number. It does not identify a person: many numbers occur under both genders."""
        return get_stem(entry.origin).partition("-")[0]


class Agedb(Pattern):
    about = About(
        "AgeDB",
        "Moschoglou et al., AgeDB: the First Manually Collected, In-the-Wild Age Database, CVPR Workshops 2017",
        f"{NON_COMMERCIAL_TERMS}; no redistribution",
        "https://ibug.doc.ic.ac.uk/resources/agedb/",
    )
    example_path = "12083_ElsaMartinelli_74_f.jpg"
    defaults = {"pattern": r"\d+_(?P<person>[^/]+)_(?P<age>\d+)_(?P<gender>[fm]) *", "centred": True}


class Agfw(Pattern):
    about = About(
        "AGFW-v2",
        "Duong et al., Automatic Face Aging in Videos via Deep Reinforcement Learning, CVPR 2019",
        "Academic research only",
        "https://dcnhan.github.io/projects/aging_project/the-agfw-database.html",
    )
    example_path = "male/age_10_14/pic_0126.png"
    defaults = {
        "pattern": r"(?=(?:.*/)?(?P<gender>male|female)/)?"
        r"(?:.*/)?age[_ -]?(?P<age_min>\d{1,3})[_-](?P<age_max>\d{1,3})/.*",
        "centred": True,
    }

    def fits(self) -> bool:
        """Return whether the paths match and contain `agfw` or `128/`. The pattern alone matches other sources."""
        return super().fits() and any(re.search(r"(?i)agfw|(^|/)128/", entry.origin) for entry in self.sample_entries())


class AllAgeFaces(Pattern):
    about = About(
        "All-Age-Faces",
        "Cheng, Li, Wang, Yu and Wang, Exploiting Effective Facial Patches for Robust Gender Recognition, "
        "Tsinghua Science and Technology 2019",
        "Its authors state no licence, and ask for a citation",
        "https://github.com/JingchunCheng/All-Age-Faces-Dataset",
    )
    example_path = "original images/00123A25.jpg"
    defaults = {"pattern": r"\d{5}A(?P<age>\d\d)"}
    LAST_FEMALE_INDEX = 7380

    def entries(self) -> Iterator[Entry]:
        """Yield only `original images/`, if present. Other directories have cropped or annotated copies."""
        entries = list(super().entries())
        original_entries = [entry for entry in entries if "original images/" in entry.origin.lower()]
        for entry in original_entries or entries:
            photo_id = get_stem(entry.origin)[:5]
            gender = ""
            if photo_id.isdecimal():
                gender = "female" if int(photo_id) <= self.LAST_FEMALE_INDEX else "male"
            yield entry._replace(cells={**entry.cells, "gender": gender})


class AppaReal(Table):
    about = About(
        "APPA-REAL",
        "Agustsson et al., Apparent and Real Age Estimation in Still Images with Deep Residual Regressors on "
        "APPA-REAL Database, FG 2017",
        SEE_HOMEPAGE_TERMS,
        "http://chalearnlap.cvc.uab.es/dataset/26/description/",
    )
    defaults = {
        "labels": "gt_avg_*.csv",
        "columns": {"file": "{file_name}_face.jpg", "age": "real_age"},
        "centred": True,
    }

    def get_origin(self, cells: Mapping[str, str]) -> str:
        """Return the photo's path in its table's directory: `gt_avg_valid.csv` lists the photos in `valid/`."""
        return cells["file"] and f"{get_stem(cells['table']).rpartition('_')[2]}/{super().get_origin(cells)}"

    def get_split(self, entry: Entry) -> Split | None:
        return super().get_split(entry) or find_split_in_name(get_stem(entry.cells["table"]))


class Fairface(Table):
    about = About(
        "FairFace",
        "Kärkkäinen and Joo, FairFace: Face Attribute Dataset for Balanced Race, Gender, and Age, WACV 2021",
        "CC BY 4.0",
        "https://github.com/joojs/fairface",
    )
    defaults = {"labels": "fairface*.csv", "columns": {"population": "race"}, "centred": True}

    def fits(self) -> bool:
        return all("service_test" in map(str.lower, table.header) for table in self.tables.values())

    def get_split(self, entry: Entry) -> Split | None:
        """Return the split of the photo's directory, which is `train/` or `val/`."""
        directory_split = find_split_in_name(posixpath.basename(posixpath.dirname(entry.origin))) or ""
        return super().get_split(entry._replace(cells={"split": directory_split, **entry.cells}))


class Fgnet(Pattern):
    about = About(
        "FG-NET",
        "Lanitis, Taylor and Cootes, Toward Automatic Simulation of Aging Effects on Face Images, IEEE TPAMI 2002",
        "Research use",
        "https://yanweifu.github.io/FG_NET_data/",
    )
    example_path = "001A02.JPG"
    defaults = {"pattern": r"(?P<person>\d{3})a(?P<age>\d{2,3})[a-z]?"}
    POINT_PATTERN = re.compile(rb"^\s*(-?\d+\.?\d*)[ \t]+(-?\d+\.?\d*)\s*$", re.MULTILINE)
    LANDMARK_INDICES = (31, 36, 67, 48, 54)  # FG-NET orders its 68 points differently from dlib.

    def describe(self, entry: Entry) -> tuple[Label, Hint]:
        """Return the label and landmarks. Those of `images/001A02.JPG` are in `points/001a02.pts`."""
        label = super().describe(entry)[0]
        root_directory = posixpath.dirname(posixpath.dirname(entry.origin))
        points_file = self.files.blob(posixpath.join(root_directory, "points", f"{get_stem(entry.origin).lower()}.pts"))
        points = self.POINT_PATTERN.findall(points_file.read()) if points_file else []
        landmarks = None
        if len(points) == 68:
            landmarks = tuple(float(coordinate) for index in self.LANDMARK_INDICES for coordinate in points[index])
        return label, Hint(landmarks_xy=landmarks)


class Megaage(TextLabelKind):
    """Reads paired lists: line N of `list/train_age.txt` is the age of the photo on line N of `list/train_name.txt`."""

    about = About(
        "MegaAge",
        "Zhang, Liu, Li and Loy, Quantifying Facial Age by Posterior of Age Comparisons, BMVC 2017",
        SEE_HOMEPAGE_TERMS,
        "http://mmlab.ie.cuhk.edu.hk/projects/MegaAge/",
    )
    age_basis = "estimated"
    defaults = {"centred": True}

    def entries(self) -> Iterator[Entry]:
        for names_path in self.named(MEGAAGE_NAMES_SUFFIX):
            prefix = names_path[: -len(MEGAAGE_NAMES_SUFFIX)]
            ages_path = f"{prefix}_age.txt"
            names = self._read_lines(names_path)
            ages = self._read_lines(ages_path)
            if len(names) != len(ages):
                raise AgelineError(
                    f"{names_path} has {len(names):,} names, but {ages_path} has {len(ages):,} ages, so their lines "
                    "cannot be paired."
                )
            list_directory, split_name = posixpath.split(prefix)
            for name, age in zip(names, ages, strict=True):
                path = posixpath.join(posixpath.dirname(list_directory), split_name, normalize_table_path(name))
                yield Entry(path, path, {"age": age, "split": find_split_in_name(split_name) or ""})

    def describe(self, entry: Entry) -> tuple[Label, Hint]:
        return self.parse_entry(entry)

    def fits(self) -> bool:
        names_paths = self.named(MEGAAGE_NAMES_SUFFIX)
        return any(self.files.has_file(f"{path[: -len(MEGAAGE_NAMES_SUFFIX)]}_age.txt") for path in names_paths)

    def _read_lines(self, path: str) -> list[str]:
        file = self.files.blob(path)
        if not file:
            raise AgelineError(f"{self.source.path} contains no file {path}.")
        check_table_size(file.size, path)
        lines = decode_text(file.read(), path, self.source.encoding).splitlines()
        return [line.strip() for line in lines if line.strip()]


class Morph(Table):
    about = About(
        "MORPH",
        "Ricanek and Tesafaye, MORPH: A Longitudinal Image Database of Normal Adult Age-Progression, FG 2006",
        "Licensed by the University of North Carolina Wilmington",
    )
    defaults = {
        "columns": {"file": "photo", "person": "id_num", "birth": "dob", "taken": "doa"},
        "dates": "month-first",
        "codes": {"population": {"B": "black", "W": "white", "H": "hispanic", "A": "asian", "O": "other"}},
    }


class Utkface(Pattern):
    about = About(
        "UTKFace",
        "Zhang, Song and Qi, Age Progression/Regression by Conditional Adversarial Autoencoder, CVPR 2017",
        NON_COMMERCIAL_TERMS,
        "https://susanqq.github.io/UTKFace/",
    )
    age_basis = "estimated"
    example_path = "25_0_0_20170116174525125.jpg"
    defaults = {
        # A few file names have one code instead of two. It could be gender or population, so only the age is read.
        "pattern": r"(?P<age>\d{1,4})_(?:(?:(?P<gender>[01])|\d?)_(?:(?P<population>[0-4])|\d?)|\d)_\d{8}[^/]*",
        "codes": {
            "gender": {"0": "male", "1": "female"},
            "population": {"0": "white", "1": "black", "2": "asian", "3": "indian", "4": "other"},
        },
    }

    def describe(self, entry: Entry) -> tuple[Label, Hint]:
        return super().describe(entry)[0], Hint(centred=".chip." in posixpath.basename(entry.origin).lower())


class Cacd(Pattern):
    """Reads photos taken from 2004 to 2013. An age is the year of a search result minus the year of birth.

    CACD_METADATA_FILE has each photo's year and rank.
    """

    about = About(
        "CACD",
        "Chen, Chen and Hsu, Cross-Age Reference Coding for Age-Invariant Face Recognition and Retrieval, ECCV 2014",
        "Academic research only",
        "https://bcsiriuschen.github.io/CARC/",
    )
    age_basis = "estimated"
    example_path = "54_Bill_Pullman_0006.jpg"
    defaults = {"pattern": r"(?P<age>\d{1,3})_(?P<person>[^/]*[^\W\d_][^/]*)_\d+", "centred": True}

    def fits(self) -> bool:
        return super().fits() and any(
            re.search(r"_.+_.+_\d{4}$", get_stem(entry.origin)) for entry in self.sample_entries()
        )

    def get_role(self, entry: Entry) -> RetrievalRole | None:
        return self._roles.get(normalize_file_name(get_stem(entry.origin)))

    def explain_layout(self) -> list[str]:
        lines = super().explain_layout()
        if not self._roles:
            message = f"The source has no {CACD_METADATA_FILE}, so CACD's retrieval by year is not scored."
            lines.append(message)
        return lines

    @cached_property
    def _roles(self) -> dict[str, RetrievalRole]:
        """Each photo's role by its normalized file stem. It is empty without CACD_METADATA_FILE."""
        for file_name in self.named(CACD_METADATA_FILE):
            try:
                struct = read_matlab(self.files.blob(file_name), "celebrityImageData")["celebrityImageData"][0, 0]
                rows = zip(*(struct[field].ravel() for field in ("name", "year", "rank")), strict=True)
                return {
                    normalize_file_name(get_stem(np.ravel(name)[0])): RetrievalRole(year=int(year), rank=int(rank))
                    for name, year, rank in rows
                }
            except (KeyError, ValueError, IndexError, TypeError) as error:
                raise AgelineError(f"{file_name} is corrupt, or lacks one of the fields name, year, rank.") from error
        return {}


class CacdVs(Kind):
    """Reads CACD's verification subset, in which `0123_0.jpg` and `0123_1.jpg` are a pair. It has no ages or names."""

    about = Cacd.about and Cacd.about._replace(title="CACD-VS")

    def describe(self, entry: Entry) -> tuple[Label, Hint]:
        stem = get_stem(entry.origin)
        if not _PAIR_NAME_PATTERN.fullmatch(stem):
            raise Rejected(Reason.BAD_LABEL, "the path does not have the form 0123_0.jpg, with a pair index below 4000")
        if self._stem_counts[stem] > 1:
            raise Rejected(Reason.BAD_LABEL, f"several files are named {stem}")
        return create_unknown_age_label(), Hint(centred=True)

    def get_role(self, entry: Entry) -> VerificationPairRole:
        pair_index = int(get_stem(entry.origin)[:4])
        fold_index, is_same_person = _locate_pair(pair_index)
        return VerificationPairRole(pair=pair_index, same=is_same_person, fold=fold_index, listed=self._pair_counts)

    @cached_property
    def _stem_counts(self) -> Counter[str]:
        return Counter(get_stem(entry.origin) for entry in self.entries())

    @cached_property
    def _pair_counts(self) -> list[tuple[int, int]]:
        """For each fold, the counts of different-person pairs and same-person pairs that the source lists."""
        pair_indices = {int(stem[:4]) for stem in self._stem_counts if _PAIR_NAME_PATTERN.fullmatch(stem)}
        counts = Counter(map(_locate_pair, pair_indices))
        return [(counts[fold_index, False], counts[fold_index, True]) for fold_index in range(CACD_VS_FOLD_COUNT)]


class ImdbWiki(Kind):
    """Reads `wiki.mat` or `imdb.mat`, which has each photo's path and year, and its person's date of birth."""

    about = About(
        "IMDB-WIKI",
        "Rothe, Timofte and Van Gool, DEX: Deep EXpectation of Apparent Age from a Single Image, ICCV Workshops 2015",
        "Academic research only",
        "https://data.vision.ee.ethz.ch/cvl/rrothe/imdb-wiki/",
    )
    max_loss = 0.75  # The authors' detector found no face, or several, in one third to two thirds of the photos.

    def entries(self) -> Iterator[Entry]:
        for file_name in self.named("wiki.mat", "imdb.mat"):
            variables = read_matlab(self.files.blob(file_name), "wiki", "imdb")
            try:
                struct = (variables["wiki"] if "wiki" in variables else variables["imdb"])[0, 0]
                columns = (map(_unwrap_matlab_scalar, struct[field].ravel()) for field in IMDB_WIKI_FIELDS)
                rows = list(zip(*columns, strict=True))
            except (KeyError, ValueError, IndexError, TypeError) as error:
                raise AgelineError(
                    f"{file_name} is corrupt, or lacks one of the fields {', '.join(IMDB_WIKI_FIELDS)}."
                ) from error
            for path, birth_datenum, year, gender_code, person, face_score, second_face_score in rows:
                origin = posixpath.join(posixpath.dirname(file_name), path)
                if face_score == -math.inf:
                    face_count = 0
                elif math.isnan(second_face_score):
                    face_count = 1
                else:
                    face_count = 2
                cells = {"datenum": birth_datenum, "year": year, "faces": face_count, "person": person}
                cells["gender"] = {0: "female", 1: "male"}.get(gender_code, "")
                yield Entry(origin, origin, {key: str(value) for key, value in cells.items()})

    def describe(self, entry: Entry) -> tuple[Label, Hint]:
        cells = entry.cells
        try:
            birth_date = date.fromordinal(int(float(cells["datenum"])) - DATENUM_OFFSET_DAYS)
            label = create_label_from_dates(
                DateRange(birth_date, birth_date, birth_date),
                DateRange.from_parts(int(float(cells["year"]))),
                **parse_person_fields(cells),
            )
        except ValueError, OverflowError:
            raise Rejected(
                Reason.BAD_LABEL, f"dob={cells['datenum']} or photo_taken={cells['year']} is not a valid date"
            ) from None
        if "age" not in cells:  # An `age` cell comes from a correction, which replaces this age.
            label.check_age()
        if cells["faces"] == "0":
            raise Rejected(Reason.NO_FACE, "the data set's detector found no face")
        if cells["faces"] == "2":  # The data set's box is around the clearer face, which may be another person's.
            raise Rejected(Reason.SEVERAL_FACES, "the data set's detector found a second face")
        return label, Hint(centred="_crop" in f"{self.source.path}/{entry.origin}")

    def fits(self) -> bool:
        return bool(self.named("wiki.mat", "imdb.mat"))


def _locate_pair(pair_index: int) -> tuple[int, bool]:
    """Return the pair's fold index, and whether it shows one person, as the first half of each fold does."""
    fold_index, index_in_fold = divmod(pair_index, CACD_VS_PAIRS_PER_FOLD)
    return fold_index, index_in_fold < CACD_VS_PAIRS_PER_FOLD // 2


def _unwrap_matlab_scalar(array: Any) -> Any:
    return array.item() if array.size == 1 else ""
