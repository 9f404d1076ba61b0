"""The quantization methods, and what each asks of a conversion. See docs/methods.md."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    name: str
    tokens: int  # of calibration text, by default; with none, weights are rounded plainly
    # Whether each layer corrects those before it. That takes a second pass, through the quantized
    # layers, and a Hessian for each layer. And a layer taken alone looks worse than it is.
    feedback: bool
    time: float  # rough, beside imatrix's


RTN = Method("rtn", tokens=0, feedback=False, time=1)
IMATRIX = Method("imatrix", tokens=2048, feedback=False, time=1)
GPTQ = Method("gptq", tokens=16384, feedback=True, time=12)
METHODS = {method.name: method for method in (IMATRIX, GPTQ, RTN)}
