"""One pass over some sequences: scores, sums, or both fused.

Sequences go in batches of similar length. A long batch is cut into segments, of which only the
beginnings are remembered and the rest is computed again on the way back: memory stays bounded.
A long sequence with too few like it to fill a batch goes alone, by chunked forward-backward.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dmc_dask.families.hmm import emissions
from dmc_dask.families.hmm.chunked import chunked_backward, chunked_forward
from dmc_dask.families.hmm.parameters import Chains
from dmc_dask.families.hmm.recursions import BAND, LEAST, backward, forward, tally_moves
from dmc_dask.families.posterior import normalise
from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.kernels.simd import LANES, load, splat, store, total
from dmc_dask.records.blocks import Sequences

SCORE, TALLY, BOTH = range(3)
NEGLIGIBLE = 1e-13  # a responsibility this far below its sequence's weight cannot move a sum
_BUFFER_CELLS = 1 << 20
_STRETCH = 1024  # steps in a chunk: enough to forget in, and few enough for the cache


class Packed(NamedTuple):
    """k components as the kernels read them, with steps that are symbols or else numbers.

    chains: the starts, the transitions padded to whole bands of states, and their transposes.
    n_sums: how many sums each component keeps for its emissions.
    symbols: (codes, tables)
    normals: (values, whether they are complete, normals, peaks)
    """

    chains: tuple[np.ndarray, ...]
    n_sums: int
    symbols: tuple | None
    normals: tuple | None

    @classmethod
    def of(
        cls,
        components: Chains,
        n_sums: int,
        symbols: tuple | None = None,
        normals: tuple | None = None,
    ) -> Packed:
        k, n_states = components.starts.shape
        width = n_states + -n_states % BAND
        matrices = np.zeros((k, width, width))
        matrices[:, :n_states, :n_states] = np.maximum(components.transitions, LEAST)
        starts = np.maximum(components.starts, LEAST, order="C")
        return cls((starts, matrices, matrices.mT.copy()), n_sums, symbols, normals)

    def single(self, j: int) -> Packed:
        one, symbols, normals = slice(j, j + 1), self.symbols, self.normals
        return Packed(
            tuple(array[one] for array in self.chains),
            self.n_sums,
            symbols and (symbols[0], symbols[1][one]),
            normals and (*normals[:2], normals[2][one], normals[3][one]),
        )


class Sums(NamedTuple):
    """Expected first states, transitions and emissions, for each component."""

    starts: np.ndarray
    transitions: np.ndarray
    emitted: np.ndarray


def run_estep(
    mode: int,
    packed: Packed,
    block: Sequences,
    order: np.ndarray,
    responsibilities: np.ndarray,
    log_weights: np.ndarray | None = None,
) -> tuple[float, Sums]:
    """Go through the sequences in `order`, which has the longest first.

    SCORE leaves the log densities in `responsibilities`, (k, n). TALLY reads that array. BOTH
    leaves the weighted responsibilities there, and returns the weighted log-likelihood.
    """
    starts, matrices, _ = packed.chains
    (k, n_states), width = starts.shape, matrices.shape[1]
    n_rows = 0 if mode == SCORE else k
    first, moves, emitted = sums = tuple(
        np.zeros((n_rows, size * LANES)) for size in (n_states, n_states * width, packed.n_sums)
    )
    per_step = 2 * width + (packed.normals[2].shape[1] if packed.normals else 0)
    room, sizes = max(64, _BUFFER_CELLS // (k * per_step * LANES)), block.lengths[order]
    n_chunked, log_likelihood = _n_chunked(sizes), 0.0
    for chunked, some in (True, slice(n_chunked)), (False, slice(n_chunked, None)):
        if not len(order[some]):
            continue
        # Scoring never goes back, so it is best off with segments that stay in the cache.
        segment = _STRETCH if chunked else 64 if mode == SCORE else room
        log_likelihood += _estep(
            mode,
            chunked,
            min(segment, room, int(sizes[some][0])),
            packed.chains,
            packed.symbols,
            packed.normals,
            plain(block.offsets, np.int64),
            np.ascontiguousarray(order[some]),
            plain(block.record_weights()),
            np.zeros(k) if log_weights is None else log_weights,
            responsibilities,
            sums,
        )

    def gather(lanes: np.ndarray) -> np.ndarray:
        return lanes.reshape(n_rows, lanes.shape[1] // LANES, LANES).sum(axis=2)

    moves = gather(moves).reshape(-1, n_states, width)
    moves *= matrices[: len(moves), :n_states]
    return log_likelihood, Sums(gather(first), moves[:, :, :n_states], gather(emitted))


def _n_chunked(sizes: np.ndarray) -> int:
    """How many of the longest sequences would each leave most of a batch's lanes idle."""
    n = 0
    while n < len(sizes) and sizes[n] >= _STRETCH and sizes[n : n + LANES].sum() < 4 * sizes[n]:
        n += 1
    return n


@kernel
def _estep(
    mode: int,
    chunked: bool,
    segment: int,
    chains: tuple[np.ndarray, ...],
    symbols: tuple | None,
    normals: tuple | None,
    offsets: np.ndarray,
    order: np.ndarray,
    weights: np.ndarray,
    log_weights: np.ndarray,
    outside: np.ndarray,
    sums: tuple[np.ndarray, ...],
) -> float:
    """Of `symbols` and `normals` one is None, and its code is not compiled."""
    (starts, matrices, transposed), (first_sums, move_sums, emitted_sums) = chains, sums
    (k, n_states), row = starts.shape, matrices.shape[1] * LANES
    likelihoods, alpha = np.empty((k, segment * row)), np.empty((k, segment * row))
    scales, live = np.empty((k, segment * LANES)), np.empty((segment + 1) * LANES)
    posteriors, messages = np.empty(segment * row), np.zeros((segment + 1) * row)
    firsts, counts = np.empty(LANES, np.int64), np.empty(LANES, np.int64)
    responsibilities, per_sequence = np.zeros((k, LANES)), np.zeros(LANES)
    predicted, log_likelihood = np.zeros(row), 0.0
    together, abreast = (1, LANES) if chunked else (LANES, 1)  # sequences, and lanes for each
    if normals is not None:
        values, complete, parameters, peaks = normals
        n_normals, size = parameters.shape[1], (segment + 3) * LANES
        points, seen = np.zeros(size * values.shape[1]), np.zeros(size * values.shape[1])
        parts, n_mix = np.empty((k, size * n_normals)), n_normals // n_states

    for batch in range(0, len(order), together):
        members = order[batch : batch + together]
        longest = (offsets[members[0] + 1] - offsets[members[0]] + abreast - 1) // abreast
        n_segments = (longest + segment - 1) // segment
        marks, returning = np.zeros((n_segments + 1, k, row)), np.zeros((k, row))
        for c in range(k):
            store(responsibilities, c * LANES, splat(0.0))
            for i in range(n_states):
                store(marks, c * row + i * LANES, splat(starts[c, i]))

        # Out through the segments, and back from the last one, whose buffers are still full.
        for visit in range(n_segments if mode == SCORE else 2 * n_segments - 1):
            index = min(visit, 2 * n_segments - 2 - visit)
            n_steps = min(segment, longest - index * segment)
            begin = index * segment * abreast
            _locate(chunked, offsets, members, begin, n_steps, firsts, counts, live)
            if normals is not None:
                emissions.load_values(values, firsts, counts, n_steps, complete, points, seen)
            for c in range(k):
                if visit > index and total(load(responsibilities, c * LANES)) == 0:
                    continue
                own = responsibilities[c] if visit == index else per_sequence
                if symbols is not None:
                    emissions.look_up_symbols(
                        symbols[0], firsts, counts, n_steps, symbols[1][c], row, likelihoods[c]
                    )
                if normals is not None:
                    emissions.score_normals(
                        points, seen, complete, n_steps, parameters[c], peaks[c], parts[c]
                    )
                    emissions.mix_normals(
                        parts[c], live, n_steps, n_states, n_mix, row, likelihoods[c], own
                    )
                if chunked:
                    chunked_forward(
                        visit == index, matrices[c], n_states, n_steps, likelihoods[c],
                        marks[index, c], predicted, alpha[c], scales[c], own,
                    )  # fmt: skip
                else:
                    for i in range(0, row, LANES):
                        store(predicted, i, load(marks, (index * k + c) * row + i))
                    forward(
                        matrices[c], n_states, n_steps, likelihoods[c], predicted,
                        alpha[c], scales[c], own,
                    )  # fmt: skip
                for i in range(0, row, LANES):
                    store(marks, ((index + 1) * k + c) * row + i, load(predicted, i))

            if visit == n_segments - 1:
                for c in range(k if chunked else 0):
                    responsibilities[c, 0] = total(load(responsibilities, c * LANES))
                log_likelihood += _turn(
                    mode, members, weights, log_weights, responsibilities, per_sequence, outside
                )
                for c in range(k):
                    if chunked:
                        store(responsibilities, c * LANES, splat(responsibilities[c, 0]))
                    for i in range(n_states):
                        store(returning, c * row + i * LANES, load(responsibilities, c * LANES))
            if visit < n_segments - 1 or mode == SCORE:
                continue

            for c in range(k):
                if total(load(responsibilities, c * LANES)) == 0:
                    continue
                if chunked:
                    chunked_backward(
                        responsibilities[c], transposed[c], n_states, n_steps, likelihoods[c],
                        alpha[c],
                        scales[c], live, returning[c], messages, posteriors,
                    )  # fmt: skip
                else:
                    backward(
                        transposed[c], n_states, n_steps, likelihoods[c], alpha[c], scales[c],
                        live, returning[c], messages, posteriors,
                    )  # fmt: skip
                tally_moves(
                    n_states, n_steps, row, alpha[c], scales[c], live, messages, move_sums[c]
                )
                for i in range(0, n_states * LANES if index == 0 else 0, abreast):
                    first_sums[c, i] += posteriors[i]
                if symbols is not None:
                    emissions.tally_symbols(
                        symbols[0], firsts, counts, n_steps, n_states, row, posteriors,
                        emitted_sums[c],
                    )  # fmt: skip
                if normals is not None:
                    emissions.share_out(
                        posteriors, likelihoods[c], n_steps, n_states, n_mix, row, parts[c]
                    )
                    emissions.tally_normals(
                        points, seen, complete, n_steps, parameters[c], parts[c], emitted_sums[c]
                    )
    return log_likelihood


@kernel
def _locate(
    chunked: bool,
    offsets: np.ndarray,
    members: np.ndarray,
    begin: int,
    n_steps: int,
    firsts: np.ndarray,
    counts: np.ndarray,
    live: np.ndarray,
) -> None:
    """Where each lane's steps from `begin` on lie in the block, and how many it has left."""
    for lane in range(LANES):
        firsts[lane], counts[lane] = 1, 0
        if chunked or lane < len(members):
            i, ahead = (members[0], lane * n_steps) if chunked else (members[lane], 0)
            firsts[lane] = min(offsets[i] + begin + ahead, offsets[i + 1])
            counts[lane] = offsets[i + 1] - firsts[lane]
    for t in range(n_steps + 1):
        for lane in range(LANES):
            live[np.uint64(t * LANES + lane)] = 1.0 if t < counts[lane] else 0.0


@kernel
def _turn(
    mode: int,
    members: np.ndarray,
    weights: np.ndarray,
    log_weights: np.ndarray,
    responsibilities: np.ndarray,
    per_sequence: np.ndarray,
    outside: np.ndarray,
) -> float:
    """Hand out the batch's log densities, or replace them with its responsibilities."""
    log_likelihood = 0.0
    if mode == BOTH:
        normalise(responsibilities, log_weights, per_sequence)
    for lane in range(LANES):
        if lane >= len(members):
            for c in range(len(responsibilities)):
                responsibilities[c, lane] = 0.0
            continue
        i = members[lane]
        if mode == BOTH:
            log_likelihood += weights[i] * per_sequence[lane]
        for c in range(len(responsibilities)):
            if mode == SCORE:
                outside[c, i] = responsibilities[c, lane]
            elif mode == BOTH:
                outside[c, i] = responsibilities[c, lane] * weights[i]
                responsibilities[c, lane] = (
                    outside[c, i] if responsibilities[c, lane] > NEGLIGIBLE else 0.0
                )
            else:
                responsibilities[c, lane] = outside[c, i]
    return log_likelihood
