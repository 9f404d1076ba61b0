"""The report that a model was published with."""

from mlxq.errors import MlxqError
from mlxq.files.mlx_folder import CONFIG, REPORT_FILE, WEIGHTS
from mlxq.hub.download import locate
from mlxq.listener import Listener
from mlxq.report.record import Report, read_report, why_stale


def stored_report(model: str, listener: Listener) -> Report:
    """Return the report of a folder or a Hub id. No weights are fetched."""

    def only_the_report(files: list[str]) -> list[str]:
        return [name for name in files if name in (REPORT_FILE, CONFIG)]

    located = locate(model, None, listener, only_the_report)
    path = located.path
    if path.name == REPORT_FILE:
        path = path.parent
    if not path.is_dir():
        raise MlxqError(f"{path} is a file. Name the model's folder.")
    report, weights = read_report(path), list(path.glob(WEIGHTS))
    if weights and not located.hub_id and (reason := why_stale(report, weights)):
        listener.warn(f"{reason} `mlxq report --source SOURCE` measures it afresh.")
    return report
