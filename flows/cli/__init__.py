"""The `gatewright` command. Each subcommand is imported when it is used, so `--help` is quick."""

import importlib
import signal
import sys
from typing import NoReturn, cast

import click

from gatewright.accel.version import VERSION
from gatewright.flows.cli.process import OwnProcess
from gatewright.storage.errors import GatewrightError, InputError, notes_of
from gatewright.storage.wording import Setting, wording

# name: (module of this package that defines it, summary)
COMMANDS = {
    "demo": ("demo", "Train and infer on bundled digits, through Prefect and Dask."),
    "devices": ("devices", "List this machine's devices, and whether each one works."),
    "shard": ("jobs", "Store a table or an image set as a zarr dataset."),
    "train": ("jobs", "Fit a logistic regression."),
    "predict": ("jobs", "Apply a trained run to a table."),
    "infer": ("jobs", "Run a neural network over a set of images."),
    "quantize": ("jobs", "Make an 8-bit model from a float32 one and some images."),
    "export": ("export", "Write a run's model as ONNX, or for InAccel."),
    "inspect": ("inspect", "Describe a dataset, a run or a model."),
    "verify": ("verify", "Check every kernel of a device against its reference."),
    "tune": ("tune", "Find and store the fastest kernel tiles for a device and shape."),
    "fpga": ("fpga", "Generate, test, build and inspect FPGA designs."),
    "serve": ("serve", "Offer the commands as forms in Prefect's UI."),
    "scheduler": ("cluster", "Run the Dask scheduler of a cluster."),
    "worker": ("cluster", "Run a Dask worker for each device of this node."),
    "certificates": ("cluster", "Make the TLS certificates of a cluster."),
}
INTERRUPTED = 130
PYTHON_ONLY = ("client", "sample_weight", "progress")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{COMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="gatewright")
def gatewright() -> None:
    """Logistic regression and batch neural network inference on FPGAs, GPUs and CPUs."""


def _as_typed(setting: Setting) -> str | None:
    """A flag, unless the command in hand takes that setting as an argument, such as DATA."""
    if setting.name in PYTHON_ONLY:
        return None
    command = gatewright.get_command(click.Context(gatewright), sys.argv[1])
    arguments = [] if command is None else command.params
    if setting.name.upper() not in [argument.human_readable_name for argument in arguments]:
        return setting.as_flag()
    return " ".join(filter(None, (setting.name.upper(), setting.value)))


def main() -> NoReturn:
    process = OwnProcess()
    try:
        run_command(process)
    except SystemExit as ending:
        process.end(cast(int, ending.code))
        raise


@wording(_as_typed)
def run_command(process: OwnProcess | None = None) -> NoReturn:
    # A plain `kill` gets the same orderly stop as Ctrl-C: a checkpoint, and no stray process.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        code = gatewright.main(prog_name="gatewright", standalone_mode=False, obj=process)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        code = 0
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "gatewright"
        _fail(f"{error.format_message()} See `{command} --help`.", 2)
    except GatewrightError as error:
        code = 2 if isinstance(error, InputError) else 1
        if process is not None and process.has_hung_device:
            process.end_abruptly(code)
        _fail("\n".join([str(error), *notes_of(error)]), code)
    except click.Abort as error:
        if process is not None:
            process.end_abruptly(INTERRUPTED)
        _fail(" ".join(["Stopped.", *notes_of(error.__cause__)]), INTERRUPTED, prefix="")
    sys.exit(code if isinstance(code, int) else 0)


def _fail(message: str, code: int, prefix: str = "Error: ") -> NoReturn:
    click.echo(prefix + message, err=True)
    sys.exit(code)
