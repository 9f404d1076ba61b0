"""The quantization methods, and what each asks of a conversion. See docs/methods.md."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    name: str
    tokens: int  # of calibration text, by default; with none, weights are rounded plainly
    time: float  # rough, beside imatrix's
    # Whether each layer corrects those before it. That takes a second pass, through the quantized
    # layers, and a Hessian for each layer. And a layer taken alone looks worse than it is.
    sequential: bool = False
    across_rows: bool = True  # whether rows make up for each other too, under the loss's gradient
    probed: int = 1024  # tokens of text for the backward sweep
    per_column: int = 0  # tokens for each column of a matrix, where that is more than `tokens`
    most_tokens: int = 0

    def tokens_for(self, filling: int) -> int:
        """Return the default amount of text, where `filling` tokens give each column one."""
        return max(self.tokens, min(self.per_column * filling, self.most_tokens))


RTN = Method("rtn", tokens=0, time=1, across_rows=False)
IMATRIX = Method("imatrix", tokens=2048, time=1, across_rows=False)
LDLQ = Method("ldlq", tokens=2048, time=1.2)
GPTQ = Method("gptq", 16384, time=8, sequential=True, probed=2048, per_column=2, most_tokens=49152)
BEST = Method("best", 24576, time=14, sequential=True, probed=8192, per_column=4, most_tokens=98304)
METHODS = {method.name: method for method in (LDLQ, GPTQ, BEST, IMATRIX, RTN)}
