"""The commands and their options. Each command's handler gets its options as keyword arguments."""

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ..schemas.methods.registry import METHOD_NAMES
from .console import escape_control_characters

AddCommand = Callable[[str, str, str], argparse.ArgumentParser]
"""Takes a command's name, its handler as `module.function`, and its description."""


class _EscapingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escape_control_characters(message))


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *arguments: Any, **options: Any) -> NoReturn:
        from importlib.metadata import version  # This import would slow down every command.

        print(f"ageline {version('ageline')}")
        parser.exit()


def create_parser() -> argparse.ArgumentParser:
    parser = _EscapingParser(
        prog="ageline", description="Build validated shards from face photos and videos, and train age models on them."
    )
    parser.add_argument(
        "--version",
        action=_VersionAction,
        nargs=0,
        default=argparse.SUPPRESS,
        help="show the installed version and exit",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, handler: str, description: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=description, description=description)
        command.set_defaults(handler=handler)
        return command

    _add_workspace_commands(add_command)
    _add_stage_commands(add_command)
    _add_model_commands(add_command)
    return parser


def _add_workspace_commands(add_command: AddCommand) -> None:
    init = add_command("init", "workspace_files.run_init", "Create a workspace, with Git and DVC")
    init.add_argument("directory", metavar="DIR", type=Path, help="the directory to create it in")
    init.add_argument("--sample", action="store_true", help="add drawn faces and videos, which need no face model")
    init.add_argument(
        "--methods",
        metavar="NAMES",
        default="all",
        help=f"`none`, or a comma-separated subset of {', '.join(METHOD_NAMES)}",
    )

    upgrade = add_command(
        "upgrade",
        "workspace_files.run_upgrade",
        "Update the workspace's stages and settings to this version and to `methods`",
    )
    upgrade.add_argument("--dry-run", action="store_true", help="list the changes, and change no file")

    add = add_command("add", "add.run_add", "Preview a source, and add it to params.yaml")
    add.add_argument("name", metavar="NAME", help="the source's name in params.yaml")
    location = add.add_mutually_exclusive_group(required=True)
    location.add_argument("path", metavar="PATH", nargs="?", help="a directory, zip, tar or table, or an fsspec URL")
    location.add_argument("--roster", action="store_true", help="add the built-in table of 100 public figures")
    add.add_argument("--kind", help="the layout of PATH, such as table, urls or fgnet (default: detected)")
    add.add_argument("--dry-run", action="store_true", help="preview the source, and change no file")
    _add_source_options(add)

    remove = add_command("remove", "remove.run_remove", "Remove a source from params.yaml")
    remove.add_argument("name", metavar="NAME", help="the source's name")

    check_kind = add_command("check-kind", "add.run_check_kind", "Test a source kind against the plug-in contract")
    check_kind.add_argument("kind", metavar="KIND", help="the kind's name")
    check_kind.add_argument("directory", metavar="DIR", help="a small example in the kind's layout")
    _add_source_options(check_kind)

    why = add_command("why", "why.run_why", "Show an input's shard or reject reason, duplicates, group and split")
    why.add_argument("query", metavar="ORIGIN", help="a file, URL, key or person, optionally prefixed with SOURCE:")

    forget = add_command("forget", "forget.run_forget", "Erase a person or file from shards, caches and later builds")
    forget.add_argument("query", metavar="PERSON_OR_FILE", help="optionally prefixed with SOURCE:")
    forget.add_argument("--dry-run", action="store_true", help="list the matching inputs, and change no file")
    forget.add_argument("--unseen", action="store_true", help="record the request even if no input matches")

    add_command("doctor", "doctor.run_doctor", "Check the programs, settings, sources, models, disk and device")

    diff = add_command("diff", "diff.run_diff", "Compare the settings, inputs and scores of two revisions")
    diff.add_argument("old", metavar="REV", nargs="?", default="HEAD", help="the earlier revision (default: HEAD)")
    diff.add_argument(
        "new", metavar="REV", nargs="?", help="the later revision, or an experiment (default: the working tree)"
    )
    diff.add_argument("--markdown", "--md", dest="as_markdown", action="store_true", help="print Markdown")
    diff.add_argument("--check", action="store_true", help="exit with 1 on a worse, lost, incomparable or stale score")
    diff.add_argument(
        "--accept",
        dest="accepted",
        metavar="METHOD",
        action="append",
        default=[],
        help="let this method's lost or incomparable scores pass --check; `all` means every method",
    )


def _add_stage_commands(add_command: AddCommand) -> None:
    add_command("scan", "stages.run_scan", "Hash the sources and the code into sources.lock.json")

    build = add_command("build", "build.run_build", "Collect, align, clean, validate and shard the sources")
    build.add_argument("--workers", metavar="N", type=_parse_count, help="worker processes (default: one per core)")
    build.add_argument("--retry", action="store_true", help="retry downloads that failed permanently")

    method_help = f"{', '.join(METHOD_NAMES)}, or a method of your own"
    train = add_command("train", "stages.run_train", "Train a method from the shards")
    train.add_argument("method", metavar="METHOD", help=method_help)

    evaluate = add_command("evaluate", "stages.run_evaluate", "Score a method or a table of predictions into metrics/")
    model = evaluate.add_mutually_exclusive_group(required=True)
    model.add_argument("method", metavar="METHOD", nargs="?", help=f"{method_help}, or a name under `predictions`")
    model.add_argument(
        "--predictions", dest="predictions_path", metavar="FILE", type=Path, help="a table of `key` and `age`"
    )
    evaluate.add_argument("--name", help="the name under which --predictions is scored")

    study = add_command("study", "stages.run_study", "Run a method's ablations into studies/")
    study.add_argument("method", metavar="METHOD", help=method_help)
    study_type = study.add_mutually_exclusive_group()
    study_type.add_argument(
        "--seeds", dest="seed_count", metavar="N", type=_parse_count, help="instead, train and score N seeds"
    )
    study_type.add_argument("--cross-dataset", action="store_true", help="instead, leave out each photo source in turn")

    report = add_command("report", "report.run_report", "Write the HTML report and each model's card")
    report.add_argument("--no-faces", dest="include_faces", action="store_false", help="omit all images and names")
    _add_output_options(report, "an .html file (default: data/report.html)", required=False)


def _add_model_commands(add_command: AddCommand) -> None:
    predict = add_command("predict", "predict.run_predict", "Estimate the age of each face in photos and videos")
    predict.add_argument("paths", metavar="FILES", nargs="+", type=Path, help="photos, videos or directories")
    predict.add_argument("--json", dest="as_json", action="store_true", help="print JSON instead of a table")

    match = add_command("match", "match.run_match", "Estimate whether two photos show one person, or rank a gallery")
    match.add_argument("photo", metavar="PHOTO", type=Path, help="a photo with one face")
    candidates = match.add_mutually_exclusive_group(required=True)
    candidates.add_argument("other", metavar="OTHER", nargs="?", type=Path, help="a second photo with one face")
    candidates.add_argument("--gallery", metavar="DIR", type=Path, help="rank its photos by their most similar face")
    match.add_argument("--top", metavar="N", type=_parse_count, default=20, help="rows to print (default: 20)")
    match.add_argument("--json", dest="as_json", action="store_true", help="print JSON, with every photo")

    age = add_command("age", "age.run_age", "Make the faces in a photo or video older or younger")
    age.add_argument("input_path", metavar="IN", type=Path, help="a photo or video")
    age.add_argument("--to", dest="target_age", metavar="AGE", type=_parse_age, required=True, help="the target age")
    age.add_argument(
        "--from",
        dest="current_age",
        metavar="AGE",
        type=_parse_age,
        help="the current age (default: estimated per person)",
    )
    age.add_argument("--exact", action="store_true", help="invert each frame as the paper does, which is much slower")
    age.add_argument(
        "--gender", type=str.lower, choices=("female", "male"), help="the gender of the neighbors that --exact uses"
    )
    _add_output_options(age, "a .jpg, .png or .webp for a photo; an .mp4, .mov or .mkv for a video")

    summarize = add_command("summarize", "summarize.run_summarize", "Write a video's summary, shot list and timeline")
    summarize.add_argument("input_path", metavar="VIDEO", type=Path, help="a video of 4 s to 10 hours")
    summarize.add_argument("--share", type=_parse_fraction, help="the maximum fraction to keep (default: dsn.share)")
    summarize.add_argument(
        "--variant",
        choices=("supervised", "unsupervised", "paper"),
        default="supervised",
        help="the policy (default: supervised)",
    )
    summarize.add_argument("--source", metavar="NAME", help="the policy's training source (default: the largest)")
    _add_output_options(summarize, "an .mp4, .mov or .mkv; a .json and a .png are written beside it")


def _add_output_options(parser: argparse.ArgumentParser, description: str, required: bool = True) -> None:
    parser.add_argument(
        "-o", "--output", dest="output_path", metavar="OUT", type=Path, required=required, help=description
    )
    parser.add_argument("--overwrite", action="store_true", help="replace existing output files")


def _add_source_options(parser: argparse.ArgumentParser) -> None:
    add_option = parser.add_argument_group("source settings").add_argument
    add_option("--labels", metavar="FILE", help="the table to read in a directory or archive; '*.csv' reads all")
    add_option("--sheet", metavar="NAME", help="the sheet to read in a workbook")
    add_option("--encoding", metavar="NAME", help="the encoding of a table or of archive member names, such as cp1252")
    add_option(
        "--column",
        metavar="LABEL=HEADING",
        action="append",
        help="a label's column, such as age=Alter or 'file=img/{id}.jpg'",
    )
    add_option("--dates", choices=("day-first", "month-first"), help="how to read 01/02/2003")
    add_option("--pattern", help="where the labels are in each path, such as '{age}/{person}_#'")
    add_option("--code", metavar="LABEL:CODE=MEANING", action="append", help="a code's meaning, such as gender:0=male")
    add_option("--given", metavar="LABEL=VALUE", action="append", help="a default label, such as age=20-24")
    add_option("--split", help="official, hash, train, val or test (default: official if it has one, or else hash)")
    add_option("--max-samples", metavar="N", type=_parse_count, help="use a stable subset of N inputs")
    add_option(
        "--extra-column",
        metavar="[NAME=]HEADING",
        action="append",
        help="a further column to copy into the manifest and the shards",
    )
    add_option("--unlabelled", "--unlabeled", action="store_true", help="keep photos that have no age")
    add_option("--each-face", action="store_true", help="make a sample of each face in an unlabelled photo")
    add_option("--centred", action="store_true", help="the labeled face is at the center of each photo")
    add_option(
        "--allow-host",
        dest="allow_hosts",
        metavar="HOST",
        action="append",
        help="a private host that its URLs may reach",
    )
    add_option(
        "--allow-path",
        dest="allow_paths",
        metavar="DIR",
        action="append",
        help="a directory outside PATH that it may read",
    )
    add_option("--f-score-by", choices=("mean", "max"), help="how the F-scores against several annotators are combined")
    add_option("--terms", metavar="TEXT", help="its terms of use, for the data set card")
    add_option("--citation", metavar="TEXT", help="its citation, for the data set card")


def _parse_fraction(text: str) -> float:
    with contextlib.suppress(ValueError):
        fraction = float(text.replace(",", ".").rstrip("%")) / (100 if text.endswith("%") else 1)
        if 0 < fraction < 1:
            return fraction
    raise argparse.ArgumentTypeError("must be between 0 and 1, such as 0.1, or a percentage, such as 10%")


def _parse_age(text: str) -> float:
    with contextlib.suppress(ValueError):
        age_years = float(text.replace(",", "."))
        if 0 <= age_years <= 120:
            return age_years
    raise argparse.ArgumentTypeError("must be an age from 0 to 120")


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number, 1 or more")
    return int(text)
