"""The conversion between a law's tree and the kernel's arrays."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from evowire.laws import kernel
from evowire.laws.constants import COEFFICIENTS, EXPONENTS
from evowire.laws.terms import FUNCTIONS, Factor, Sum, Term

_FUNCTION_NAMES = list(FUNCTIONS)
_MAX_MULTIPLIED_EXPONENT = 9  # A larger integer power is computed through its logarithm.
_MAGNITUDE_ROW_COUNT = 15
_SETUP_WORK = 4e4  # building a tape and reading it back, in the units of `Workspace.work`


class Relaxation(IntEnum):
    """Which simple constants a fit may change. It may always change those that are not simple."""

    NONE = 0
    OUTER = 1  # coefficients other than ±1, and the outermost exponent of every positive variable
    SPARSE = 2  # also all other coefficients, and the exponents that are not 0
    DENSE = 3  # also the exponent of every positive variable in every term


class _Edge(NamedTuple):
    source: int
    parameter: float
    is_free: bool


class TapedLaw:
    """A law as the kernel's arrays. Its nodes are in the order of `iter_nodes`, then the root."""

    def __init__(
        self,
        term: Term,
        relaxation: Relaxation,
        sample: kernel.Sample,
        positive_variables: tuple[int, ...],
        work: np.ndarray,
    ) -> None:
        self._relaxation = relaxation
        self._sample = sample
        self._positive_variables = positive_variables
        self._variable_count = len(sample.x)
        self._kinds: list[int] = []
        self._edge_offsets = [0]
        self._edges: list[_Edge] = []
        self._append_sum(Sum("identity", (term,)), is_root=True)
        sources, parameters, is_free = zip(*self._edges, strict=True)
        self.parameters = np.array(parameters, float)
        self.is_free = np.array(is_free)
        self.tape = self._build_tape(np.array(sources))
        self.space = self._create_workspace(work)
        work += _SETUP_WORK
        kernel.fix_exponents_of_signed_bases(*self.kernel_arguments)

    @property
    def kernel_arguments(self) -> tuple[Any, ...]:
        return self.tape, self.parameters, self.is_free, self._sample, self.space

    def _append_node(self, kind: int, edges: list[_Edge]) -> int:
        self._kinds.append(kind)
        self._edges += edges
        self._edge_offsets.append(len(self._edges))
        return self._variable_count + len(self._kinds) - 1

    def _append_sum(self, node: Sum, is_root: bool = False) -> int:
        edges = []
        for term_index, term in enumerate(node.terms):
            # The term around a plain sum can rescale it, so the sum's first term is constant.
            is_pinned = node.function == "identity" and term_index == 0 and not is_root
            is_free = self._relaxation >= Relaxation.SPARSE or term.coefficient not in COEFFICIENTS
            if self._relaxation == Relaxation.OUTER:
                is_free = is_root or abs(term.coefficient) != 1
            is_phase = node.function != "identity" and not term.factors
            is_dense = self._relaxation == Relaxation.DENSE and not (is_pinned or is_phase)
            is_dense |= is_root and self._relaxation >= Relaxation.OUTER
            source = self._append_product(term, is_pinned, is_dense)
            edges.append(_Edge(source, term.coefficient, is_free and not is_pinned))
        return self._append_node(_FUNCTION_NAMES.index(node.function), edges)

    def _append_product(self, term: Term, is_pinned: bool, is_dense: bool) -> int:
        edges = []
        for base, exponent in term.factors:
            is_free = self._relaxation >= Relaxation.SPARSE or exponent not in EXPONENTS
            if isinstance(base, Sum):
                is_free &= base.function != "exp"  # Its terms' coefficients have the same effect.
                edges.append(_Edge(self._append_sum(base), exponent, is_free))
            else:
                edges.append(_Edge(base, exponent, (is_free or is_dense) and not is_pinned))
        if is_dense:
            sources = {edge.source for edge in edges}
            absent_variables = (index for index in self._positive_variables if index not in sources)
            edges += (_Edge(index, 0.0, True) for index in absent_variables)
        return self._append_node(kernel.PRODUCT, edges)

    def _build_tape(self, sources: np.ndarray) -> kernel.Tape:
        kinds, edge_offsets = np.array(self._kinds), np.array(self._edge_offsets)
        # Each node is the source of one edge, which for a product holds its coefficient.
        edges_by_source = np.zeros(self._variable_count + len(kinds), int)
        edges_by_source[sources] = np.arange(len(sources))
        edges_by_node = np.where(
            kinds == kernel.PRODUCT, edges_by_source[self._variable_count :], -1
        )
        coefficient_edges = edges_by_node.repeat(edge_offsets[1:] - edge_offsets[:-1])
        return kernel.Tape(kinds, edge_offsets, sources, coefficient_edges)

    def _create_workspace(self, work: np.ndarray) -> kernel.Workspace:
        variables = slice(self._variable_count)
        shape = (self._variable_count + len(self._kinds), len(self._sample.y))
        values, logs, slopes, sensitivities = np.zeros((4, *shape))
        values[variables] = self._sample.x
        logs[variables] = self._sample.log_x
        mean_logs = np.zeros(len(values))
        mean_logs[variables] = self._sample.mean_log_x
        is_multiplied = np.abs(self.parameters) <= _MAX_MULTIPLIED_EXPONENT
        is_multiplied &= self.parameters % 1 == 0
        uses_log = (self.tape.coefficient_edges >= 0) & ~is_multiplied
        residuals = np.zeros(len(self._sample.y))
        return kernel.Workspace(
            values, logs, slopes, sensitivities, mean_logs, uses_log, residuals, work
        )

    def to_term(self) -> Term:
        """Return the law with its current parameters, and each sum's terms by decreasing size."""
        parameters, sources = self.parameters.tolist(), self.tape.sources.tolist()
        # A median ignores the few rows in which a small term diverges.
        magnitudes = np.sort(np.abs(self.space.values[:, :_MAGNITUDE_ROW_COUNT]))
        median_magnitudes = magnitudes[:, magnitudes.shape[1] // 2].tolist()

        def get_sort_key(edge: int) -> float:
            return float(-abs(parameters[edge]) * median_magnitudes[sources[edge]])

        nodes: list[Any] = list(range(self._variable_count))
        for node_index, kind in enumerate(self._kinds):
            edges = range(self._edge_offsets[node_index], self._edge_offsets[node_index + 1])
            if kind == kernel.PRODUCT:
                factors = (Factor(nodes[sources[edge]], parameters[edge]) for edge in edges)
                nodes.append(tuple(factor for factor in factors if factor.exponent))
            else:
                terms = (
                    Term(parameters[edge], nodes[sources[edge]])
                    for edge in sorted(edges, key=get_sort_key)
                )
                nodes.append(Sum(_FUNCTION_NAMES[kind], tuple(terms)))
        (term,) = nodes[-1].terms
        return Term(*term)
