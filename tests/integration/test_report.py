"""The report in a browser, and the cards in third-party readers, with HTML markup in file names and labels."""

import json
import shutil

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from ageline.schemas.config import create_round_trip_yaml
from support.commands import run_command
from support.paths import REPOSITORY_ROOT

pytestmark = pytest.mark.slow

MARKUP = """"'><img src=x onerror=alert(1)>{{ 7*7 }}&amp;"""
OFFLINE_BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def markup_workspace(tmp_path_factory, prefect_api_url):
    root = tmp_path_factory.mktemp("report")
    run_command(root, "ageline", "init", ".", "--sample")
    table_path = root / "data/raw/sample/portraits/labels.csv"
    rows = pd.read_csv(table_path, dtype=str)
    for name in rows["file"]:
        path = table_path.with_name(name)
        if path.exists():
            path.rename(path.with_name(MARKUP + name))
    rows.loc[rows["age"] == "thirty", "age"] = "</figcaption><script>alert(2)</script>"
    rows.assign(file=MARKUP + rows["file"], population="</svg><script>alert(3)</script>").to_csv(
        table_path, index=False
    )
    params = create_round_trip_yaml().load(root / "params.yaml")
    params["sources"] = {name: params["sources"][name] for name in ("albums", "portraits", "talks")}
    params["sources"]["portraits"]["terms"] = f"{MARKUP}\n---\n| [a](b)"
    create_round_trip_yaml().dump(params, root / "params.yaml")
    run_command(root, "dvc", "repro", "evaluate-dldl", PREFECT_API_URL=prefect_api_url)
    return root


@pytest.fixture
def page():
    browser_path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path, args=OFFLINE_BROWSER_FLAGS).new_page()
        page.unexpected_events = []
        page.on(
            "request",
            lambda request: request.url.startswith(("data:", "file:")) or page.unexpected_events.append(request),
        )
        for event in ("dialog", "pageerror", "console"):
            page.on(event, lambda payload: page.unexpected_events.append(payload))
        yield page


@pytest.mark.parametrize("width", [360, 1280])
def test_report_escapes_markup_and_plays_clips(markup_workspace, page, width):
    run_command(markup_workspace, "ageline", "report")
    page.set_viewport_size({"width": width, "height": 800})
    page.goto((markup_workspace / "data/report.html").as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
    text = page.inner_text("body")
    for expected_text in (f"{MARKUP}blurred.jpg", "<script>alert(2)</script>", "</svg><script>alert(3)</script>"):
        assert expected_text in text
    assert page.locator("script, [onerror]").count() == 0
    assert page.locator("#blurred + .gallery img, #bad_label + .gallery img, #labels .sets img").count() == 4
    assert page.locator("#dldl .gallery img").count() == 24
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.evaluate("document.querySelector('video').play()")
    page.wait_for_timeout(1500)
    assert page.evaluate("document.querySelector('video').currentTime") > 0
    assert page.unexpected_events == []


def test_hugging_face_and_mlcroissant_read_cards(markup_workspace, tmp_path):
    script = """
import json, datasets, mlcroissant
faces, clips = (datasets.load_dataset("data/dataset", *name) for name in ((), ("clips",)))
croissant = mlcroissant.Dataset("data/dataset/croissant.json")
clip = next(iter(clips.values()))[0]
print(json.dumps({
    "faces": {split: sorted(row["key"] for row in rows["json"]) for split, rows in faces.items()},
    "sizes": [faces["test"][0]["jpg"].size, clip["0199.jpg"].size],
    "clips": sum(map(len, clips.values())),
    "records": [len(list(croissant.records(name))) for name in ("samples", "rejects")],
}))"""
    tools_directory = REPOSITORY_ROOT / ".test-tools/cards/bin"
    offline_environment = {
        "HF_HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        "CROISSANT_CACHE": str(tmp_path),
        "PYTHONPATH": None,
    }
    run_command(
        markup_workspace,
        tools_directory / "mlcroissant",
        "validate",
        "--jsonld",
        "data/dataset/croissant.json",
        **offline_environment,
    )
    loaded = json.loads(
        run_command(markup_workspace, tools_directory / "python", "-c", script, **offline_environment).splitlines()[-1]
    )
    manifest, rejects = (
        pd.read_parquet(markup_workspace / f"data/dataset/{name}.parquet") for name in ("manifest", "rejects")
    )
    faces = manifest.query("modality == 'faces'").replace({"split": {"val": "validation"}})
    assert loaded["faces"] == {split: sorted(rows["key"]) for split, rows in faces.groupby("split")}
    assert (loaded["sizes"], loaded["clips"]) == ([[224, 224]] * 2, 4)
    assert loaded["records"] == [len(manifest), len(rejects)]
