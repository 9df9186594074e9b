"""The `weir` command. Subcommands load on use, so `weir serve` imports nothing of the load tester."""

from importlib import import_module

import click

from gateway import __version__
from gateway.core.errors import InputError

# name: (module with a `command`, summary)
COMMANDS = {
    "demo": ("loadtest.demo", "Compare policies on a simulated fleet; needs no GPU."),
    "serve": ("gateway.serve", "Run the gateway in front of replicas."),
    "up": ("gateway.up.cli", "Start vLLM on this machine's GPUs and serve in front of it."),
    "doctor": ("gateway.doctor.cli", "Check live replicas before they take traffic."),
    "experiment": ("gateway.experiment.command", "A/B-test policies or pools on a running gateway."),
    "keys": ("gateway.access.command", "Make a key for a client."),
    "usage": ("loadtest.commands.usage", "Sum tokens and cost from request logs."),
    "bench": ("loadtest.commands.bench", "Send a workload to a target and measure goodput."),
    "compare": ("loadtest.commands.compare", "Run one workload under several policies or deployments."),
    "capacity": ("loadtest.commands.capacity", "Find the highest load that meets the SLO."),
    "autoscale": ("loadtest.commands.autoscale", "Calibrate an autoscaler's signal and threshold."),
    "tune": ("loadtest.commands.tune", "Find the vLLM flags, fleet shape and policy that carry the most."),
    "size": ("loadtest.commands.size", "Work out what fits on a GPU before launching it."),
    "trace": ("loadtest.commands.trace", "Describe a trace file."),
    "report": ("loadtest.commands.report", "Explain request logs, or show runs side by side."),
    "fit": ("loadtest.commands.fit", "Fit an engine profile to records or a live replica."),
    "sim": ("loadtest.commands.sim", "Serve simulated vLLM replicas over HTTP."),
}


class BadInput(click.ClickException):
    exit_code = 2  # as for a bad option; 1 means that a study ran and missed its target


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(COMMANDS[cmd_name][0]).command if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on `weir ... | head`
        except (InputError, OSError) as error:
            raise BadInput(str(error)) from error


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="weir")
def main() -> None:
    """A gateway and load tester for fleets of vLLM servers."""


if __name__ == "__main__":
    main(prog_name="weir")
