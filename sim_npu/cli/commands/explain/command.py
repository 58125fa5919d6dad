"""Usage: sim-npu explain [OPERATOR | RULE] [FLAGS]

Lists the operators; or gives one operator's parameters, modes, slots, dtypes, rules and sanitizer
checks; or explains the rule or finding that a message names.

Examples:
  sim-npu explain MultiLatentAttention
  sim-npu explain MultiLatentAttention --mode=spec --param=head_num=128
  sim-npu explain mla.block-size
"""

from functools import partial
from typing import Any

from absl import app, flags

from sim_npu.cli.arguments import Arguments
from sim_npu.cli.output import Result
from sim_npu.errors import LaunchError


def define_flags(values: flags.FlagValues) -> None:
    text = partial(flags.DEFINE_string, flag_values=values)
    text("mode", None, "Describe only this one of the operator's named parameter sets.")
    text(
        "param",
        None,
        "Describe only these parameters: a JSON object or key=value,key=value; repeatable. "
        "Those not given come from --mode, or else take the device's own defaults.",
    )
    flags.DEFINE_bool(
        "markdown", False, "Print Markdown; with no name, the whole reference.", flag_values=values
    )


def main(arguments: Arguments) -> Result:
    # These import JAX, which --help must not wait for.
    from sim_npu import catalogue
    from sim_npu.cli.commands.explain import pages

    values, names = arguments.values, arguments.operands
    if len(names) > 1:
        raise app.UsageError(f"explain takes one operator or rule, got {len(names)} names.")
    if values.markdown and values.json:
        raise app.UsageError("--markdown and --json are two formats. Drop one.")
    is_rule = bool(names) and "." in names[0]
    if arguments.given("mode", "param") and (is_rule or not names):
        raise app.UsageError(
            "--mode and --param need an operator, as in "
            "`sim-npu explain MultiLatentAttention --mode=spec`."
        )
    if not names:
        data = catalogue.everything()
        page = pages.reference(data) if values.markdown else pages.overview(data)
    elif is_rule:
        try:
            data = catalogue.explain(names[0])
        except ValueError as error:
            raise app.UsageError(str(error)) from None
        page = pages.rule(data)
    else:
        data = _operator(names[0], arguments)
        page = pages.operator(data)
    if values.markdown:
        return Result.text(pages.markdown(page), data)
    return Result(data, partial(pages.show, page))


def _operator(name: str, arguments: Arguments) -> dict[str, Any]:
    from sim_npu import catalogue
    from sim_npu.cli.commands.run import workload
    from sim_npu.ops.define import registry

    with workload.usage_errors():
        operator = registry.find(name)
    if not arguments.given("mode", "param"):
        return catalogue.of_operator(operator)
    mode, changes = arguments.values.mode, list(arguments.by_precedence("param"))
    params = workload.build_params(name, changes, mode=mode, from_defaults=mode is None)
    try:
        return catalogue.of_params(params, "given" if changes else mode)
    except LaunchError as error:
        if mode is not None:
            raise
        hint = "Parameters not given take the device's defaults; --mode starts from a valid set."
        message = f"{error.message} {hint}"
        raise LaunchError(message, error.status, error.phase, error.rule) from None
