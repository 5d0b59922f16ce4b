"""The `autoparallel capture` command."""

from typing import Annotated

import typer

from autoparallel.cli.options import Batch, Seq, TargetName, check_target
from autoparallel.cli.terminal import NO, answer, working
from autoparallel.preflight import require_environment


def capture(
    target: TargetName,
    route: Annotated[str, typer.Option(metavar="NAME", help="auto, functorch, descriptors or exported.")] = "auto",
    dynamic: Annotated[bool, typer.Option("--dynamic", help="Make the inputs' sizes symbolic.")] = False,
    batch: Batch = None,
    seq: Seq = None,
) -> None:
    """Print the joint graph and check it against eager."""
    check_target(target, batch, seq)
    with working(f"Capturing {target}"):
        require_environment()
        from autoparallel.cli.checks.listing import list_graph
        from autoparallel.cli.checks.one_process import check_capture, obstacle
        from autoparallel.cli.target import Target
        from autoparallel.search.request import check_sizes
        from compat import capture_joint
        from compat.capture import module_of

        source = Target(target, batch, seq)
        model, inputs = source.load("meta")
        check_sizes(module_of(model), inputs.args, inputs.kwargs)
        joint = capture_joint(model, inputs.args, inputs.kwargs, route, dynamic)
    answer(list_graph(joint))
    with working("Checking against eager"):
        reason = obstacle(model, copies=4, will_build=source.is_hugging_face)
        if not reason and source.is_hugging_face:
            model, inputs = source.load()
        verdict = None if reason else check_capture(model, inputs, joint.route, dynamic)
    answer(f"\n{verdict or f'Not checked against eager: {reason}'}")
    if verdict and not verdict.passed:
        raise typer.Exit(NO)
