"""The commands that run a flow. Their arguments, flags and help all come from the requests."""

import inspect
from typing import Any

import click

from gatewright.flows import requests, session
from gatewright.flows.cli.flags import flag_for, given, json_flag
from gatewright.flows.cli.printing import print_facts, print_json, print_tables
from gatewright.flows.cli.process import OwnProcess
from gatewright.flows.cli.several import Command
from gatewright.flows.display.metrics import calibration_table, class_metrics
from gatewright.flows.reports import REPORTS
from gatewright.storage.wording import setting, worded

TRACK = requests.Option("track", session.Reporting.model_fields["track"], "reporting")
SUDDEN_END = (
    "Error: The command was killed, or its device crashed. If memory ran out, lower "
    f"{setting('device_memory')}. With {setting('workers', 1)}, a crash is explained."
)
# Devices that are worth opening before the rest of the command has been checked.
EARLY = ("auto", "gpu", "cpu")
CONTINUE = f" Add {setting('resume', True)} to continue from what was saved."


def _one_or_several(context: click.Context, argument: click.Parameter, words: Any) -> Any:
    """A shell makes several arguments of photos/*.jpg. A table has to be one."""
    if len(words) < 2:
        return next(iter(words), None)
    from gatewright.storage.images.sources import holds_images

    if argument.name == "data" and not holds_images(words[0]):
        plural, extra = "s" * (len(words) > 2), " ".join(words[1:])
        raise click.UsageError(f"Got unexpected extra argument{plural} ({extra})", context)
    return words


def _command(kind: type[requests.Request]) -> click.Command:
    """What a job cannot do without is an argument, but for `--out`, which reads better named."""
    options = kind.options()
    inputs = [o for o in options.values() if o.field.is_required() and o.name != "out"]

    def run(as_json: bool, **values: Any) -> None:
        if "expect" in values and values["out"] is None and values["expect"] is None:
            raise click.UsageError("Missing option '--out'.", click.get_current_context())
        if process := click.get_current_context().find_object(OwnProcess):
            process.avoid_needless_imports()
            if "device" in values and not (values["workers"] or values["scheduler"]):
                process.explain_sudden_end(worded(SUDDEN_END + CONTINUE * ("resume" in values)))
                if (device := values["device"] or "auto") in EARLY and not values.get("bitstream"):
                    process.open_device(device)
        report = REPORTS[kind.job](getattr(session, kind.job)(**given(values)))
        if as_json:
            print_json(report.values)
            return
        print_facts(report.facts)
        for name, evaluation in list(report.evaluations.items())[-1:]:
            # Unseen classes first, since a long table is cut short.
            per_class = sorted(evaluation.per_class, key=lambda row: row.seen)
            calibration = calibration_table(evaluation.calibration, evaluation.per_class[1].label)
            print_tables(class_metrics(per_class, f"On the {name} data"), calibration)

    run = json_flag(run)
    for option in reversed([*options.values(), TRACK]):
        if option in inputs and option.name in ("images", "data"):
            run = click.argument(option.name, nargs=-1, required=True, callback=_one_or_several)(
                run
            )
        elif option in inputs:
            run = click.argument(option.name)(run)
        else:
            # A command's result is lost unless it is written, or compared with an expected one.
            run = flag_for(option, required=option.name == "out" and "expect" not in options)(run)
    described = [f"{option.name.upper()}: {option.help}" for option in inputs]
    text = "\n\n".join([inspect.cleandoc(kind.__doc__ or ""), *described])
    return click.command(kind.job, help=text, cls=Command)(run)


shard_command = _command(requests.ShardRequest)
train_command = _command(requests.TrainRequest)
predict_command = _command(requests.PredictRequest)
infer_command = _command(requests.InferRequest)
quantize_command = _command(requests.QuantizeRequest)
