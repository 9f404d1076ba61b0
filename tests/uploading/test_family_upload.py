"""A family's repos."""

RTN = ("--method", "rtn")


def test_each_width_gets_a_repo_that_links_to_the_others(cli, hub, source, tmp_path):
    flags = ("-o", tmp_path, *RTN, "--bits", "4,8", "--upload-repo")
    refused = cli("convert", source, *flags, "me/tiny-4bit")
    assert (refused.status, "Give me/tiny." in refused.err) == (1, True)
    result = cli("convert", source, *flags, "me/tiny")
    assert (result.status, "warning" in result.err) == (0, False)
    for own, other in ((4, 8), (8, 4)):
        assert hub.repos[f"me/tiny-{own}bit"].private
        assert f'"bits": {own}' in hub.read(f"me/tiny-{own}bit", "config.json").decode()
        card = hub.read(f"me/tiny-{own}bit", "README.md").decode()
        assert f"[{other}-bit](https://huggingface.co/me/tiny-{other}bit)" in card

    assert "warning" not in cli("upload", tmp_path / "tiny-4bit", "me/tiny-4bit").err
    assert "links to me/new-8bit" in cli("upload", tmp_path / "tiny-4bit", "me/new-4bit").err
    assert cli("upload", tmp_path / "tiny-4bit", "me/alone").status == 0
    assert "| 8-bit |" in hub.read("me/alone", "README.md").decode()


def test_eval_fetches_the_revision_that_the_report_names(cli, hub, source, tmp_path):
    files = {path.name: path.read_bytes() for path in source.iterdir()}
    hub.put("me/base", files)
    assert cli("convert", "me/base", "-o", tmp_path / "out", *RTN).status == 0
    hub.put("me/base", files | {"model.safetensors": b"spoilt"})
    result = cli("eval", tmp_path / "out", "--windows", 1)
    assert (result.status, "The source is me/base" in result.err) == (0, True)
