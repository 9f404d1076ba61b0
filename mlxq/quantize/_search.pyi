from mlxq.quantize.fallback_loops import descend_codes as descend_codes
from mlxq.quantize.fallback_loops import round_groups as round_groups
from mlxq.quantize.fallback_loops import round_with_feedback as round_with_feedback
from mlxq.quantize.fallback_loops import search_groups as search_groups
