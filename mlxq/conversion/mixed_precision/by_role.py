"""Mixed precision with no measurement: each layer is taken to cost what its role usually does."""

import re

from mlxq.conversion.job import Job
from mlxq.conversion.mixed_precision.allocation import trial_formats, with_mixed_precision
from mlxq.conversion.plan import Plan
from mlxq.models.layer_names import block_number
from mlxq.quantize.allocation import typical_loss

# A layer's share of its block's KL at the same bits, by the end of its name. Those of attention and
# the MLP are means of the measured costs of SmolLM2-135M, SmolLM2-1.7B and Granite 3.1 1B-A400M.
_SHARES = {
    r"gate_up_proj|input_linear|c_fc|fc1|dense_h_to_4h": 0.42,
    r"down_proj|w2|output_linear|mlp\.c_proj|fc2|dense_4h_to_h": 0.31,
    r"up_proj|w3": 0.24,
    r"gate_proj|w1": 0.18,
    r"qkv\w*|query_key_value|c_attn": 0.17,
    r"[qk]_proj|q_[ab]_proj|w[qk]|embed_q|in_proj_[ab]": 0.035,
}
_OTHER_SHARE = 0.1  # values and attention's output, and any layer that is not named
_HEAD, _TABLE = 5, 0.5  # in blocks
_AT_AN_END = 2  # times the others, for the first block and the last


def planned_by_role(job: Job) -> Plan:
    if job.budget is None:
        return job.plan
    streamed = job.streamed
    numbers = [number for name in streamed.layers if (number := block_number(name)) is not None]
    ends = {min(numbers, default=0), max(numbers, default=0)}

    def share(name: str) -> float:
        if name == streamed.head or streamed.is_table(name):
            return _HEAD if name == streamed.head else _TABLE
        named = (share for end, share in _SHARES.items() if re.search(rf"({end})$", name))
        return next(named, _OTHER_SHARE) * (_AT_AN_END if block_number(name) in ends else 1)

    costs = {
        name: {each: share(name) * typical_loss(each) for each in trial_formats(list(sizes))}
        for name, sizes in job.budget.sizes.items()
    }
    return with_mixed_precision(job.plan, job.budget, costs, {}, streamed)
