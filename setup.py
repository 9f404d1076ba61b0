"""The C modules. Both are optional: without a compiler, mlxq runs their NumPy twins."""

from pathlib import Path

from setuptools import Extension, setup


def extension(name: str, folder: str, *flags: str) -> Extension:
    return Extension(
        name,
        sources=sorted(str(path) for path in Path(folder).glob("*.c")),
        depends=sorted(str(path) for path in Path(folder).glob("*.h")),
        extra_compile_args=["-O3", "-std=gnu11", "-pthread", "-fno-math-errno", *flags],
        extra_link_args=["-pthread"],
        libraries=["m"],
        optional=True,
    )


setup(
    ext_modules=[
        extension("mlxq.cpu._kernels", "mlxq/cpu/csrc", "-fvisibility=hidden", "-g0"),
        extension("mlxq.quantize._search", "mlxq/quantize/csrc", "-fno-trapping-math"),
    ]
)
