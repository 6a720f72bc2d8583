"""The work behind each kind of request. Only `answer` calls it, once the owner's policy allows."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial

import numpy as np

from dmc_dask.consensus.views import Recipe, cluster_view
from dmc_dask.errors import DataError, TooFewRecords
from dmc_dask.families.base import Family
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.io.beside import offers, read_as_found, read_beside, varying
from dmc_dask.io.formats import model_options
from dmc_dask.io.labelings import Labelings
from dmc_dask.io.labels import Labelled, write_labels
from dmc_dask.io.records import Records, read_records
from dmc_dask.io.stamps import data_stamp, is_path
from dmc_dask.io.suspects import respelled
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.fitting import CACHED_CELLS
from dmc_dask.mixture.outlines import Outline, labelling_notes
from dmc_dask.privacy import local
from dmc_dask.privacy.counted import CountedRecords
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.steps import PrivateRecords
from dmc_dask.privacy.support import counts_terms
from dmc_dask.protocol.messages import (
    Answer,
    CheckAnswer,
    CheckRequest,
    JoinAnswer,
    Joining,
    JoinRequest,
    LabelAnswer,
    LabelingsAnswer,
    LabelingsRequest,
    LabelRequest,
    Private,
    ReleaseAnswer,
    ReleaseRequest,
    Request,
    SumsRequest,
)
from dmc_dask.protocol.refusals import Code, Refused
from dmc_dask.records.blocks import Block, Table
from dmc_dask.records.reading import ModelReading
from dmc_dask.records.schema import Schema, column_key
from dmc_dask.records.source import Source
from dmc_dask.site.differential import answer_privately, introduce_privately
from dmc_dask.site.local import LocalSite
from dmc_dask.site.sums import answer_sums, introduce, summary


def compute(site: LocalSite, request: Request, policy: Privacy | None, fitted_here: bool) -> Answer:
    """fitted_here: whether the request's run began with a release of this site."""
    match request:
        case ReleaseRequest() if policy:
            return _release(site, request, policy)
        case JoinRequest() if policy:
            counted = _counted(site, request)
            terms = _counts_terms(site, request, request.family, counted.source)
            introduction = introduce(site, request, policy, counted, False, terms)
            return JoinAnswer(introduction=introduction, absent=_absent(site, terms, counted))
        case CheckRequest() if policy:
            counted = _read_counted(site, request, CACHED_CELLS)
            terms = _counts_terms(site, request, request.family, counted.source)
            columns = summary(counted, request.family, policy, terms)
            return CheckAnswer(summary=columns, absent=_absent(site, terms, counted))
        case SumsRequest() if policy and policy.epsilon:
            made = answer_privately(site, request, _private(site, request, policy))
            return _noting_kept_back(site, made, *request.columns.outcomes)
        case SumsRequest():
            return _noting_kept_back(site, answer_sums(site, request, _counted(site, request)))
        case LabelRequest():
            site.shelf.clear(site.name)
            return _label(site, request, fitted_here)
        case LabelingsRequest():
            return _labelings(site, request)
    raise TypeError(type(request))


def _noting_kept_back(site: LocalSite, made: Answer, *unused: str) -> Answer:
    """For the owner's audit, since a request names the columns of all the sites."""
    if site.policy is None:
        return made
    listed = (*site.study.columns, *site.study.outcomes) if site.study else ()
    closed = (name for name in listed if not offers(site.reading, name))
    kept_back = (*site.reading.ignore, *closed, *unused)
    return made.with_private(Private(kept_back=kept_back)) if kept_back else made


def _release(site: LocalSite, request: ReleaseRequest, policy: Privacy) -> ReleaseAnswer:
    family, counted = request.family, None
    if request.join != "no" and not policy.epsilon:
        counted = _counted(site, request)
    elif request.join != "no" and site.fitted is None:
        private = _private(site, request, policy)
        if private.public:
            return ReleaseAnswer(
                release=None,
                introduction=introduce_privately(site, request, policy, private),
                absent=private.absent if site.policy is None else (),
            )
    records = counted.source if counted else _records(site, request, family).cached(CACHED_CELLS)
    assert isinstance(records, Records)
    terms = not policy.epsilon and _counts_terms(site, request, family, records)
    wanted = local.Request(
        family,
        request.clusters,
        request.components,
        policy,
        request.seed,
        site.fitted,
        terms,
        site.reading.declared,
        request.n_starts,
    )
    # Whether a table of terms has some column would tell whether anyone holds that term. Under an
    # epsilon no cell may decide that, so every table counts as one.
    absent = () if site.policy is not None and (terms or policy.epsilon) else records.absent
    try:
        release, withheld = local.fit_and_release(site.name, records, wanted)
    except TooFewRecords as error:
        if policy.epsilon:  # Its noisy sums have decided so, and are charged for.
            return ReleaseAnswer(release=None, private=Private(cause=str(error)))
        if counted is None:
            raise Refused(Code.TOO_FEW, str(error), absent) from None
        return ReleaseAnswer(
            release=None,
            introduction=introduce(site, request, policy, counted, False, terms),
            absent=absent,
            private=Private(cause=str(error), notes=_varying(counted)),
        )
    model = release.model
    reading = ModelReading.of(site.reading, model.schema.columns, family.sequential)
    return ReleaseAnswer(
        release=replace(release, model=replace(model, reading=reading)),
        introduction=introduce(site, request, policy, counted, True, terms) if counted else None,
        absent=absent,
        private=Private(withheld=asdict(withheld), notes=_varying(counted)),
    )


def _varying(records: CountedRecords | None) -> tuple[str, ...]:
    """A death that is entered only at the last visit would count for a part of its person."""
    return tuple(
        f"Outcome {name!r} differs between rows of one person, who then counts for each row in "
        "equal parts. For one value a person, repeat it in every row or leave the others empty."
        for name in (varying(records.outcomes()) if records else ())
    )


def _counts_terms(site: LocalSite, request: Request, family: Family, records: Source) -> bool:
    """By the owner's whole table, since a request could leave out all but a few terms."""
    if site.reading.declared:
        return False
    if site.policy is not None and request.columns.ignore:
        with suppress(DataError):  # The columns that are left out may hold text.
            whole = read_records(site.data, family, site.reading, one_of_many=True)
            return counts_terms(next(iter(whole.read())))
    return counts_terms(next(iter(records.read())))


def _counted(site: LocalSite, request: Joining | SumsRequest) -> CountedRecords:
    """The records of a run's sums, which are read once if there is room to keep them."""
    gated = request.privacy.at_least(site.policy).gated
    key = (
        request.run,
        data_stamp(site.data, site.reading),
        request.family,
        request.columns,
        gated,
    )
    if (held := site.shelf.key_of(site.name)) and held[0] == key[0] and held[1] != key[1]:
        raise Refused(Code.CHANGED)
    read = partial(_read_counted, site, request)
    return site.shelf.take(site.name, key, read, streams=is_path(site.data))


def _read_counted(
    site: LocalSite, request: Joining | SumsRequest | CheckRequest, room: float
) -> CountedRecords:
    family, columns = request.family, request.columns

    def read_outcomes(records: CountedRecords) -> Table:
        blocks = records.source.read() if family.sequential and columns.outcomes else ()
        ids = [block.ids for block in blocks if block.ids is not None]
        sequences = np.concatenate(ids) if ids else None
        return read_beside(site.data, site.reading, columns.outcomes, records.n_records, sequences)

    records = _records(site, request, family, Schema(columns.only) if columns.only else None)
    gated = request.privacy.at_least(site.policy).gated
    return CountedRecords(site.name, records, gated, room, read_outcomes)


def _absent(site: LocalSite, terms: bool, records: CountedRecords) -> tuple[str, ...]:
    assert isinstance(records.source, Records)
    return () if site.policy is not None and terms else records.source.absent


def _private(site: LocalSite, request: Joining | SumsRequest, policy: Privacy) -> PrivateRecords:
    """The same under an epsilon."""
    key = (
        request.run,
        data_stamp(site.data, site.reading),
        request.family,
        request.columns,
        policy,
    )

    def read(room: float) -> PrivateRecords:
        records = _records(site, request, request.family)
        return PrivateRecords(records, request.family, policy, site.reading.declared, room)

    return site.shelf.take(site.name, key, read, streams=is_path(site.data))


def _label(site: LocalSite, request: LabelRequest, fitted_here: bool) -> LabelAnswer:
    """The counts of the labels have not passed the gate, so only the owner sees them."""
    model, outlines, notes = request.model, list[Outline](), []
    # An owner who labels other data gets the fit's reading, and a check that the data suits it.
    stranger = site.policy is None and not fitted_here
    if stranger and (options := model_options(model, site.data, site.reading, site.name)):
        site = replace(site, reading=replace(site.reading, **options))
        shown = (f"--{o} {v if isinstance(v, str) else ','.join(v)}" for o, v in options.items())
        notes.append(f"The records were read with {' '.join(shown)}, as in the fit.")
    if stranger and model.reading.unrecorded:
        notes.append(
            "The model rests on a file of format version 1, which does not say how its records "
            "were read. Give any --missing, --sequence and --step that they were read with."
        )
    if stranger and model.reading.step and not site.reading.step:
        notes.append(f"There is no column {model.reading.step!r}, so the rows' own order holds.")

    def outlined(block: Block) -> Block:
        if stranger and (not outlines or block.schema != outlines[-1].schema):
            if complaint := respelled(block, model.schema, site.reading.keep):
                raise DataError(f"{complaint} Spell them alike, or keep them apart with --keep.")
            outlines.append(Outline.of_records(block))
        return block

    def labelled(block: Block) -> Labelled:
        found = model.assess(model.prepare(block))
        chances = found.probabilities.T if request.probabilities else None
        return Labelled(found.labels, found.confidence, block.ids, found.outlier_scores, chances)

    parts = _records(site, request, model.family, model.schema).through(outlined).map(labelled)
    if site.labels:
        store = target = site.labels
    else:
        assert site.home
        store = f"labels/{request.run}/{site.name}.zarr"
        target = str(site.home / store)
    counts = write_labels(
        target,
        parts,
        replace=site.replace or not site.labels,  # The run's folder holds only its own attempts.
        n_labels=model.n_clusters,
        id_name=site.reading.sequence or site.reading.id,
    )
    notes += labelling_notes(model, outlines)
    return LabelAnswer(store=store, private=Private(label_counts=counts.tolist(), notes=(*notes,)))


def _labelings(site: LocalSite, request: LabelingsRequest) -> LabelingsAnswer:
    records = _records(site, request, request.family or Gaussian())
    source, recipe = (
        records.cached(CACHED_CELLS),
        Recipe(request.clusters, request.family, site.clusterer),
    )
    parts = [block.ids for block in source.read() if block.ids is not None]
    labels = cluster_view(source, recipe, generator(request.seed, "view", site.name))
    ids = np.concatenate(parts) if parts else None
    Labelings(site.name, [], labels, ids)  # An empty or repeated id is named here, at the site.
    if (policy := site.policy or (site.study and site.study.privacy)) and policy.gated:
        labels = np.column_stack([_without_small(column, policy) for column in labels.T])
    return LabelingsAnswer(
        labels=labels,
        ids=None if ids is None else ids.tolist(),
        absent=() if site.policy else records.absent,
    )


def _without_small(labels: np.ndarray, policy: Privacy) -> np.ndarray:
    """Small clusters join the largest. Left unlabelled, their members would stand out as much."""
    found, inverse, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if (sizes * (found >= 0)).max() < policy.min_records:
        raise TooFewRecords(f"No cluster has the {policy.min_records} records that it needs.")
    largest = found[(sizes * (found >= 0)).argmax()]
    return np.where(sizes[inverse] < policy.min_records, largest, labels)


def _records(
    site: LocalSite, request: Request, family: Family, schema: Schema | None = None
) -> Records:
    """The columns that the owner offers, less those that the request leaves out."""
    own, outcomes = site.reading, request.columns.outcomes
    asked = (*request.columns.ignore, *outcomes)
    reading = replace(own, ignore=(*own.ignore, *asked), described=outcomes)
    if any(
        policy and policy.epsilon for policy in (site.policy, getattr(request, "privacy", None))
    ):
        # Else one record could change how all the others are read.
        reading = replace(reading, decimal=own.decimal or ".", by_header=True)
    if isinstance(request, CheckRequest):
        records = read_as_found(site.data, family, reading, site.threads)
    else:
        # Labels stay here, so they come from the values as they are.
        how = {"one_of_many": site.one_of_many, "held": not isinstance(request, LabelRequest)}
        records = read_records(site.data, family, reading, schema, site.threads, **how)
    if site.policy is None:
        return records
    lacking = set(map(column_key, records.absent))
    # Under another spelling, a column that the owner means to keep back would leave after all.
    if misspelt := [name for name in own.ignore if column_key(name) in lacking]:
        raise DataError(f"There is no column {misspelt[0]!r}, which the owner's --ignore names.")
    # A column that the owner does not offer is, for the coordinator, one that does not exist.
    named = (*asked, *map(str, getattr(family, "categorical", ())))
    lacking |= {column_key(name) for name in named if not offers(own, name)}
    return replace(records, absent=tuple(name for name in named if column_key(name) in lacking))
