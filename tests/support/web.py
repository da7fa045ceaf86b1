"""Loopback mocks of a video search and of Wikipedia's API."""

import csv
import json
from urllib.parse import parse_qs, urlsplit
from xml.sax.saxutils import escape

import av
import cv2

from .paths import REAL_DATA_DIRECTORY, REPOSITORY_ROOT
from .videos import write_video

SPEECH_CLIP_NAMES = ("Blunt", "Daines", "Noem", "Obama_clip1", "Obama_clip3", "Ocasio", "feifei", "reagan", "uncrop")


def get_query_parameter(handler, name):
    return parse_qs(urlsplit(handler.path).query).get(name, [""])[0]


def serve_search(site, results):
    """Serve `results`, which maps a query to RSS items: a `link` path, and optionally `title` and `pubDate`."""

    def handle_request(handler):
        items = (
            item | {"link": site.url + item["link"]}
            for item in results.get(get_query_parameter(handler, "search_query"), ())
        )
        tags = ("".join(f"<{tag}>{escape(text)}</{tag}>" for tag, text in item.items()) for item in items)
        feed = f"<?xml version='1.0'?><rss><channel>{''.join(f'<item>{item}</item>' for item in tags)}</channel></rss>"
        handler.reply(feed.encode(), "application/rss+xml")

    site.routes["/results"] = handle_request


def serve_wikipedia(site, photos, photo_date="3 May 2026"):
    """Serve a page image for each entry of `photos`, which maps a person's name to a JPEG."""
    file_names = {name: f"Photo_{index}.jpg" for index, name in enumerate(photos)}
    site.routes |= {f"/{file_names[name]}": data for name, data in photos.items()}
    metadata = {"LicenseShortName": "CC BY 4.0", "Artist": "<a href='x'>A &amp; B</a>", "DateTimeOriginal": photo_date}

    def handle_request(handler):
        title = get_query_parameter(handler, "titles")
        if get_query_parameter(handler, "prop") == "imageinfo":
            info = {"thumburl": f"{site.url}/{title.removeprefix('File:')}", "descriptionurl": f"{site.url}/{title}"}
            page = {"imageinfo": [info | {"extmetadata": {name: {"value": text} for name, text in metadata.items()}}]}
        else:
            page = {"pageimage": file_names[title]} if title in file_names else {"missing": True}
        handler.reply(json.dumps({"query": {"pages": [page | {"title": title}]}}).encode())

    site.routes["/api.php"] = handle_request


def encode_rgb_jpeg(pixels):
    return cv2.imencode(".jpg", pixels[..., ::-1])[1].tobytes()


def serve_roster(site, output_directory):
    """Serve a distinct video for each roster row, cut from a real speech at full resolution. Return their paths."""
    rows = list(csv.DictReader((REPOSITORY_ROOT / "cli/roster.csv").read_text(encoding="utf-8").splitlines()[1:]))
    results = {}
    photos = {}
    paths = []
    for clip_index, name in enumerate(SPEECH_CLIP_NAMES):
        with av.open(str(next((REAL_DATA_DIRECTORY / "clips").glob(f"*{name}*.mp4")))) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        for variant_index, row in enumerate(rows[clip_index :: len(SPEECH_CLIP_NAMES)]):
            start = min(25 * variant_index, max(0, len(frames) - 300))
            clip_frames = [frame[:, ::-1] if variant_index % 2 else frame for frame in frames[start : start + 300]]
            path = write_video(
                output_directory / f"{clip_index}-{variant_index}.mp4",
                clip_frames,
                preset="veryfast",
                crf=str(18 + variant_index / 2),
            )
            site.routes[f"/{path.name}"] = path.read_bytes()
            photos[row["person"]] = encode_rgb_jpeg(frames[-1 - variant_index])
            results[row["query"]] = [{"link": f"/{path.name}", "title": row["query"]}]
            paths.append(path)
    serve_search(site, results)
    serve_wikipedia(site, photos)
    return paths
