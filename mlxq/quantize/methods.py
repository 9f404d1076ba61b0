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
    low_rank: bool = False  # whether errors are fed back under a diagonal plus low-rank Hessian
    gradients: bool = False  # whether rows make up for each other too, under the loss's gradient
    per_column: int = 0  # tokens for each column of a matrix, where that is more than `tokens`
    most_tokens: int = 0

    def tokens_for(self, filling: int) -> int:
        """Return the default amount of text, where `filling` tokens give each column one."""
        return max(self.tokens, min(self.per_column * filling, self.most_tokens))


RTN = Method("rtn", tokens=0, feedback=False, time=1)
IMATRIX = Method("imatrix", tokens=2048, feedback=False, time=1)
LDLQ = Method("ldlq", tokens=2048, feedback=False, time=1.2, low_rank=True)
GPTQ = Method("gptq", tokens=16384, feedback=True, time=12, per_column=4, most_tokens=49152)
BEST = Method(
    "best", tokens=49152, feedback=True, time=30, gradients=True, per_column=16, most_tokens=98304
)
METHODS = {method.name: method for method in (LDLQ, GPTQ, BEST, IMATRIX, RTN)}
