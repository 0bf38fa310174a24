"""The `list` and `plugins` commands."""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path

import click

from rslossbench.cli.encoders import print_encoders, print_weights
from rslossbench.errors import UserError, make_unknown_name_error
from rslossbench.registry.component import Component, get_type_noun
from rslossbench.registry.registry import PLURAL_BY_COMPONENT_TYPE, TYPE_BY_NAME, get_registry
from rslossbench.registry.type_inference import infer_component_type
from rslossbench.reporting.tables import Table
from rslossbench.reporting.terminal import create_console, print_table


@click.command("list")
@click.argument(
    "query", required=False, metavar=f"[{'|'.join(PLURAL_BY_COMPONENT_TYPE.values())}|encoders|weights|torchgeo]"
)
@click.argument("name", required=False)
def list_command(query: str | None, name: str | None) -> None:
    """List the registered components. With a name, show its description and options.

    NAME may be FILE.py:NAME. `list encoders` and `list weights` print the names for --encoder and --weights that
    contain NAME, and `list torchgeo` those of torchgeo's datasets.
    """
    registry = get_registry()
    if query is None:
        for component_type in filter(registry.list_components, PLURAL_BY_COMPONENT_TYPE):
            _print_components(component_type)
        create_console().print("See also `list encoders`, `list weights` and `list torchgeo`.")
    elif query.lower() in ("encoder", "encoders", "weights"):
        (print_weights if query.lower() == "weights" else print_encoders)(name)
    elif (query if name is None else f"{query} {name}").lower() in ("torchgeo", "datasets torchgeo"):
        from rslossbench.datasets.torchgeo_catalog.component import list_torchgeo_names

        click.echo("\n".join(list_torchgeo_names()))
    elif ":" in query and not name:
        _print_description(registry.get(infer_component_type(query), query))
    elif query.lower() in TYPE_BY_NAME:
        if name:
            _print_description(registry.get(TYPE_BY_NAME[query.lower()], name))
        else:
            _print_components(TYPE_BY_NAME[query.lower()])
    elif name:
        raise make_unknown_name_error("component type", query, PLURAL_BY_COMPONENT_TYPE.values())
    else:
        components = [component for key in PLURAL_BY_COMPONENT_TYPE for component in registry.list_components(key)]
        if not (matches := [component for component in components if component.name.lower() == query.lower()]):
            valid_names = [*PLURAL_BY_COMPONENT_TYPE.values(), *(component.name for component in components)]
            raise make_unknown_name_error("name", query, valid_names)
        for component in matches:
            _print_description(component)
    if broken := [plugin.package_info.package for plugin in registry.plugins if plugin.errors]:
        click.echo(f"Plugins with errors: {', '.join(broken)}. See `rslossbench plugins`.", err=True)


def _print_components(component_type: str) -> None:
    components = get_registry().list_components(component_type)
    rows = [(component.name, _format_summary(component)) for component in components]
    print_table(Table.from_text([PLURAL_BY_COMPONENT_TYPE[component_type].capitalize(), ""], rows))
    create_console().print()


def _format_summary(component: Component) -> str:
    try:
        summary = component.summary
    except UserError as error:
        return str(error)
    return summary if component.is_built_in else f"{summary} [{component.package_info.package}]"


def _print_description(component: Component) -> None:
    console, package_info = create_console(), component.package_info
    noun = get_type_noun(component.component_type)
    article = "an" if noun[0] in "aeiou" else "a"
    console.print(f"{component.name}: {article} {noun} of {package_info.package} {package_info.version}".strip() + "\n")
    for paragraph in filter(None, (component.registered_summary, *component.description.split("\n\n"))):
        is_section = paragraph.partition("\n")[0].endswith(":")  # such as Args, whose line breaks matter
        console.print(paragraph if is_section else paragraph.replace("\n", " "), "\n")
    rows = [
        (
            f"{component.component_type}.{name}",
            "required" if option.is_required else repr(option.default),
            option.type_name,
        )
        for name, option in component.options.items()
    ]
    if rows:
        print_table(Table.from_text(["--set", "default", "type"], rows))
    else:
        console.print("No options.")


@click.group("plugins", invoke_without_command=True)
@click.pass_context
def plugins_commands(context: click.Context) -> None:
    """Show the installed plugins, their components, and any errors in loading them."""
    if context.invoked_subcommand:
        return
    console = create_console()
    for plugin in get_registry().plugins:
        console.print(f"{plugin.package_info.package} {plugin.package_info.version}", style="bold")
        for key, plural in PLURAL_BY_COMPONENT_TYPE.items():
            if names := [component.name for component in plugin.components if component.component_type == key]:
                console.print(f"  {plural}: {', '.join(names)}", soft_wrap=True)
        if plugin.events:
            console.print(f"  events: {', '.join(plugin.events)}", soft_wrap=True)
        for error in plugin.errors:
            console.print(f"  error: {error}", style="red", soft_wrap=True)


@plugins_commands.command("new")
@click.argument("name")
@click.option(
    "--type",
    "component_type",
    type=click.Choice(["loss", "model", "dataset"], case_sensitive=False),
    help="What the package provides. Default: model or dataset if NAME has that word, or else loss.",
)
def new_command(name: str, component_type: str | None) -> None:
    """Create an installable package in the directory NAME, with a loss, model or dataset called NAME and its test."""
    from rslossbench.contracts.scaffold import write_plugin_package

    component_type, component_name, source_path = write_plugin_package(Path(name), component_type)
    click.echo(
        f"Wrote {name}. The {component_type} is in {source_path}. Next:\n"
        f"  pip install -e {shlex.quote(name if Path(name).is_absolute() else f'./{name}')}\n"
        f"  rslossbench run --{component_type} {component_name}\n"
        "  rslossbench report"
    )


@plugins_commands.command("check")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--set", "assignments", metavar="KIND.OPTION=VALUE", multiple=True, help="An option to check it with.")
def check_command(names: tuple[str, ...], assignments: tuple[str, ...]) -> None:
    """Check losses, models, datasets, augmentations and metrics against their contracts.

    NAME is a component, a package or FILE.py:NAME. By default: every loss, and the components of other packages.
    A dataset's data is read only if NAME is that dataset.
    """
    from rslossbench.contracts.checks import run_checks, select_components
    from rslossbench.runs.settings import parse_settings

    console, settings, failures = create_console(), parse_settings(assignments), []

    def report_failure(message: str) -> None:
        failures.append(message)
        console.print(f"FAILED {message}", style="red", soft_wrap=True)

    for plugin in get_registry().plugins:
        if not names or plugin.package_info.package in names:
            for load_error in plugin.errors:
                report_failure(f"{plugin.package_info.package}: {load_error}")
    setting_types = {component_type for component_type, _ in settings}
    for component in select_components(names, setting_types.pop() if len(setting_types) == 1 else None):
        options = {name: values[0] for (key, name), values in settings.items() if key == component.component_type}
        with redirect_stdout(sys.stderr):
            errors = run_checks(component, options, names)
        subject = f"{component} of {component.package_info.package}"
        if passed := [name for name, error in errors.items() if not error]:
            console.print(f"passed {subject}: {', '.join(passed)}", soft_wrap=True)
        for name, error in errors.items():
            if error:
                report_failure(f"{subject}, {name}: {error}")
    if failures:
        raise click.ClickException(f"Checks failed: {len(failures)}.")
