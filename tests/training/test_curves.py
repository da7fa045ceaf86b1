from dvclive import Live


def test_overridden_dvclive_methods_exist():
    """`training/curves.py` overrides them. If DVCLive renames one, it may post to DVC Studio again."""
    assert {"_init_dvc", "_init_studio"} <= vars(Live).keys()
