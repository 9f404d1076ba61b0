import json
import math
import random

import pytest
from scored_fixtures import *  # noqa: F403


@pytest.fixture(scope="session")
def mixture(ours):
    """A folder with only a report: of a mixture with Granite's names and 24 blocks."""
    report, rng = json.loads((ours / "mlxq-report.json").read_text()), random.Random(0)

    def layer(name, shape, bits, kl):
        size = math.prod(shape) * (2 * bits + 1) // 16
        fields = {"name": name, "shape": shape, "bits": bits, "group_size": 64, "bytes": size}
        return report["layers"][1] | fields | {"kl": kl * 10 ** rng.uniform(-1, 0)}

    layers = [layer("model.embed_tokens", [49152, 1024], 6, 0.1)]
    for block in (f"model.layers.{number}" for number in range(24)):
        layers += [layer(f"{block}.self_attn.{p}_proj", [1024, 1024], 5, 4e-6) for p in "qkvo"]
        layers.append(layer(f"{block}.block_sparse_moe.router.layer", [32, 1024], 8, 4e-6))
        for part, bits in (("gate", 3), ("up", 3), ("down", 5)):
            name = f"{block}.block_sparse_moe.switch_mlp.{part}_proj"
            layers.append(layer(name, [32, 512, 1024], bits, 0.003))
    report["quality"].update(kl=sum(each["kl"] for each in layers), top1=0.8, plain_kl=0.3)
    report.update(
        layers=layers,
        bytes_after=sum(each["bytes"] for each in layers),
        parameters=sum(math.prod(each["shape"]) for each in layers),
    )
    (folder := ours.with_name("mixture")).mkdir()
    (folder / "mlxq-report.json").write_text(json.dumps(report))
    return folder
