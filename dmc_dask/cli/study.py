"""`dmc study`, `dmc key`, and the --study option of other commands."""

import inspect
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from dmc_dask.cli import options as opt
from dmc_dask.cli.display import say
from dmc_dask.cli.reading import with_reading
from dmc_dask.errors import Waiting

_with_path = opt.option_group(
    "study",
    "Study",
    {"study": (str, "STUDY.toml", "Take the columns and the privacy policy from this study.")},
    lambda study=None: study,
)


_with_mailbox = opt.option_group(
    "post",
    "Study",
    {
        "mailbox": (str, "URL", "Ask the study's sites through this folder or URL."),
        "home": (str, "DIR", "Where `dmc key` made the coordinator's key."),
        "once": (bool, "", "Go as far as the answers allow, and exit. Run it again to go on."),
    },
    dict,
)


def with_mailbox(command: opt.Command) -> opt.Command:
    """Give a command its `post`, or None. It goes between `with_study` and `with_cluster`."""

    @wraps(command)
    def run(post: Any, **given: Any) -> None:
        from dmc_dask.coordinator.mail import open_post

        where = (post.get("home"), post.get("mailbox"), post.get("once", False))
        tell = partial(say, stderr=True)
        try:
            command(post=open_post(given["study"], *where, given["access__timeout"], tell), **given)
        except Waiting as waiting:
            say(str(waiting))

    return _with_mailbox(run)


def with_study(command: opt.Command) -> opt.Command:
    """Give a command its `study`, or None. It must be the outermost decorator."""
    return _with_path(reading_study(command))


def reading_study(command: opt.Command) -> opt.Command:
    """Read the `study` that a command is given, whose policy fills in the privacy options."""

    @wraps(command)
    def run(study: Any, **given: Any) -> None:
        if study is not None:
            from dmc_dask.io.studies import read_study

            study = read_study(study)
            _note_looser(study, given)
            for name, value in study.limits.items():
                if given.get(f"privacy__{name}", value) is None:
                    given[f"privacy__{name}"] = value
        command(study=study, **given)

    run.__signature__ = inspect.signature(command, eval_str=True)  # type: ignore[attr-defined]
    return run


def _note_looser(study: Any, given: dict[str, Any]) -> None:
    agreed = vars(study.privacy) | {"max_releases": study.max_releases}
    for name, limit in agreed.items():
        own: Any = given.get(f"privacy__{name}", given.get(name))
        numbers = isinstance(own, int | float) and isinstance(limit, int | float)
        if numbers and (own < limit if name.startswith("min_") else own > limit):
            option = f"--{name.replace('_', '-')} {own:g}"
            say(f"Note: {option} is looser than the study's {limit:g}, which holds.", stderr=True)


@with_reading
def study(
    file: Annotated[str, typer.Argument(metavar="FILE", help="An example table.")],
    *,
    output: Annotated[str, typer.Option("-o", metavar="STUDY.toml", help="The file to write.")],
    outcome: opt.Outcome = None,
    treatment: opt.Treatment = None,
    force: opt.Force = False,
    reading: Any,
) -> None:
    """Draft a study, which every owner will read and approve, from an example table."""
    from dmc_dask.io.atomic import check_target, write_text
    from dmc_dask.io.drafts import draft_study

    opt.refuse_input_as_output(output, file)
    check_target(output, force)
    with opt.about(file):
        name, outcomes = Path(output).stem, opt.split_names(outcome)
        text = draft_study(file, name, outcomes=outcomes, treatment=treatment, reading=reading)
    write_text(output, text, replace=force)
    say(f"{output} is a draft. Check its columns, and add each party's key from `dmc key`.")


def key(
    home: Annotated[Path, typer.Option(metavar="DIR", help="This party's own folder.")],
) -> None:
    """Make this party's key once, and print its public half for the study."""
    from dmc_dask.io.studies import make_key

    say(make_key(home))
    say(f"That line goes into the study. The secret half stays in {home}.", stderr=True)
