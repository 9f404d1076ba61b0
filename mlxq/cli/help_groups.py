"""`--help` with a command's flags in groups. Those that are in none are its usual ones."""

from typing import Any

from typer.core import TyperCommand

_USUAL = "Options"
_GROUPS = {
    "Size and format": "--bpw --max-size --uniform --layer --group-size --mode --dtype -d",
    "Calibration": "--calibration-tokens --calibration-pictures",
    "Chat template": "--chat-template-config --tools --json-schema --prefill-response --raw",
    "Sampling": "--temp --top-p --top-k --min-p --repetition-penalty --seed --stop",
    "Speed and memory": "--lookup --draft --kv-bits",
    "Reading the model": "--text-only --adapter --no-adapter --revision --config --tokenizer "
    "--set --base --allow-zeros --trust-remote-code",
    "Uploading": "--upload-repo --public --private --replace",
    "As in mlx-lm": "--hf-path --quantize",
}
_FEW = 10  # flags, which are quicker to read as one list


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = {each: each.get_help_record(ctx) for each in self.get_params(ctx)}
        shown = {each: record for each, record in records.items() if record}
        sections: dict[str, list[Any]] = {title: [] for title in ("Arguments", _USUAL, *_GROUPS)}
        for each, record in shown.items():
            titles = (title for title, flags in _GROUPS.items() if {*each.opts} & {*flags.split()})
            title = next(titles, _USUAL) if len(shown) > _FEW else _USUAL
            sections["Arguments" if each.param_type_name == "argument" else title].append(record)
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
