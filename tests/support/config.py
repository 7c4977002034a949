from nemo_vlm.resolve import load_config


def make_config(tmp_path, *overrides, command="train"):
    """A checked config whose run and caches are under `tmp_path`, with no logger."""
    places = [f"run_dir={tmp_path / 'run'}", f"cache_dir={tmp_path / 'cache'}"]
    return load_config([*places, "logger=none", *map(str, overrides)], command)
