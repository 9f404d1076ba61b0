"""A NaN that comes late in a text is an error, on a GPU as on a CPU."""

import numpy as np
import pytest
from tiny_checkpoints import EMBED, llama, poke, save


@pytest.mark.parametrize("flags", [("-m", 4), ("-m", 9), ("-m", 9, "--temp", 0.01), ("--draft",)])
def test_a_nan_after_the_first_token_is_an_error(cli, device, flags, tmp_path):
    save(tmp_path / "m", poke(llama(), EMBED, (ord("d"), 0), np.nan))
    if flags == ("--draft",):
        save(tmp_path / "draft")
        flags = ("-m", 9, "--draft", tmp_path / "draft")
    result = cli("generate", tmp_path / "m", "-p", "a", *flags)
    assert result.status == 1 and "not finite" in result.err
    assert "bcd".startswith(result.out.strip())
