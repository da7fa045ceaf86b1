import numpy as np

from ageline.datasets.demo.generate import write_tvsum_sample
from support.files import read_directory_files


def test_demo_videos_are_deterministic(tmp_path):
    for name in "ab":
        write_tvsum_sample(tmp_path / name, np.random.default_rng(0))
    assert read_directory_files(tmp_path / "a") == read_directory_files(tmp_path / "b")
