from mlxq.quantize.twin import descend_codes as descend_codes
from mlxq.quantize.twin import round_with_feedback as round_with_feedback
from mlxq.quantize.twin import search_groups as search_groups
