"""Link functions and losses. Rows and schemas reference a loss, so this module imports neither.

A link maps network outputs to predictions. A loss combines a task, a link, the formula that
training minimizes, and the error metric that is reported. Other code calls the methods of these
objects and does not branch on their names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import Any, ClassVar

import numpy as np

from evowire.algebra import NUMPY_ALGEBRA, Algebra, Formula, TensorAlgebra, Value

# This multiple of the squared tilt keeps the minimum of a tilted Huber loss at 0.
TILT_OFFSET_FACTOR = 1 / 80
_MAX_PINBALL_SCALE_FACTOR = 12.0  # A larger scale would smooth an extreme quantile's loss too much.
_QUANTILE_PREFIX = "quantile "


@dataclass(frozen=True)
class Link:
    """The identity link, with one output for each target. It is the base class of all links."""

    name: str = "identity"
    reference_class_count: int = 0  # The number of classes with no output and a logit fixed at 0.

    def to_predictions(self, outputs: np.ndarray) -> np.ndarray:
        """Map `outputs` of shape (rows, outputs) to shape (rows, targets) or (rows, classes)."""
        return outputs

    def clip_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Return `predictions` of the encoded targets, clipped to the range of this link."""
        return predictions

    def to_outputs(self, predictions: np.ndarray) -> np.ndarray:
        """Return the network outputs that correspond to `predictions` of the encoded targets."""
        return predictions


class _LogitLink(Link):
    """A link whose outputs are logits and whose encoded targets are one-hot."""

    def pad_logits(self, outputs: np.ndarray) -> np.ndarray:
        """Return `outputs` with a leading column of zeros for each reference class."""
        return np.pad(outputs, ((0, 0), (self.reference_class_count, 0)))

    def to_predictions(self, outputs: np.ndarray) -> np.ndarray:
        logits = self.pad_logits(outputs)
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True))

    def clip_predictions(self, predictions: np.ndarray) -> np.ndarray:
        probabilities = predictions.clip(1e-3, 1 - 1e-3)  # Tree ensembles are overconfident.
        if self.reference_class_count:
            return probabilities
        return np.asarray(probabilities / probabilities.sum(axis=1, keepdims=True))

    def to_outputs(self, predictions: np.ndarray) -> np.ndarray:
        probabilities = predictions.clip(1e-6, 1 - 1e-6)
        if self.reference_class_count:
            return np.asarray(np.log(probabilities / (1 - probabilities)))
        return np.asarray(np.log(probabilities))


class _LogLink(Link):
    """A link whose outputs are the logarithms of rates, which are relative to their mean."""

    def to_predictions(self, outputs: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(np.minimum(outputs, 80)))

    def clip_predictions(self, predictions: np.ndarray) -> np.ndarray:
        return predictions.clip(0.05)  # A leaf without events does not prove a rate of 0.

    def to_outputs(self, predictions: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(predictions.clip(1e-6)))


IDENTITY_LINK = Link()
LOG_LINK = _LogLink("log")
LOGIT_LINK = _LogitLink("sigmoid", 1)
MULTINOMIAL_LOGIT_LINK = _LogitLink("softmax")
LINKS = (IDENTITY_LINK, LOGIT_LINK, MULTINOMIAL_LOGIT_LINK, LOG_LINK)


@dataclass(frozen=True)
class Loss:
    """A regression loss: `residual_formula` of each residual, averaged over outputs and rows."""

    name: str
    error_name: str
    power: float  # The error, in the target's units, is the mean loss to the power 1 / `power`.
    residual_formula: Formula = lambda residual, algebra: residual * residual
    task: str = "regression"
    link: Link = IDENTITY_LINK
    quantile: float | None = None  # The quantile of the target that minimizes it, if any does.
    is_surrogate: ClassVar[bool] = False  # Whether `residual_formula` only approximates the loss.
    # The multiplier of the residual scale in each stage of a fit.
    scale_schedule: ClassVar[tuple[float, ...]] = (1.0,)
    is_mean_based: ClassVar[bool] = True  # Whether the error is a function of a mean over rows.

    def __reduce__(self) -> tuple[Callable[[str], Loss], tuple[str]]:
        return get_loss, (self.name,)

    @property
    def tilt(self) -> float:
        """The slope that training adds to `residual_formula`. It is 0 for a symmetric loss."""
        return 0.0 if self.quantile is None else 2 - 4 * self.quantile

    @property
    def is_symmetric(self) -> bool:
        """Whether the loss depends only on the absolute difference of output and target."""
        return self.link is IDENTITY_LINK and not self.tilt

    @property
    def noise_floor(self) -> float:
        """The loss below which differences are float32 rounding, which selection must ignore."""
        return float(1e-6**self.power)

    def compute_row_losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return shape (rows,) losses for `outputs` and `targets` of shape (rows, outputs)."""
        return np.asarray(self.residual_formula(outputs - targets, NUMPY_ALGEBRA).mean(axis=1))

    def transform_mean(self, mean: float) -> float:
        """Convert `mean`, the weighted mean of `compute_row_losses`, to the overall loss.

        This is the identity here. The absolute losses return the square.
        """
        return mean

    def compute_loss(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
        return self.transform_mean(
            float(np.average(self.compute_row_losses(outputs, targets), weights=weights))
        )

    def compute_residual_scale(self, loss: float) -> float:
        """Return the value by which training divides the residuals, given the expected `loss`.

        It is 1, except that a surrogate loss returns the error that corresponds to `loss`.
        """
        return 1.0

    def compute_keras_loss(self, keras: Any, outputs: Any, targets: Any, scale: Any = 1.0) -> Any:
        """Return the training loss of `outputs` against `targets` as a Keras tensor.

        It is `scale`² * `residual_formula`(residual / `scale`) with `tilt`, averaged over the last
        axis.
        """
        residuals = (outputs - targets) / scale
        pointwise_losses = self.residual_formula(residuals, TensorAlgebra(keras.ops))
        if self.tilt:
            pointwise_losses += self.tilt * residuals + TILT_OFFSET_FACTOR * self.tilt**2
        return keras.ops.mean(pointwise_losses * scale * scale, axis=-1)

    def compute_error(self, loss: float, target_scale: float = 1.0) -> float:
        return float(max(loss, 0.0) ** (1 / self.power) * target_scale)

    def compute_l2_penalty(self, noise_variance: float, targets: np.ndarray) -> float:
        """Return the L2 coefficient of a Gaussian prior on the weights.

        It is proportional to min(`noise_variance`, 1) / `targets.size`.
        """
        return 2.0 * min(noise_variance, 1.0) / targets.size

    def compute_relative_resolution(
        self, loss: float, outputs: np.ndarray, rounding_error: float
    ) -> float:
        """Return `rounding_error`, an absolute error of `outputs`, over the error at `loss`."""
        return rounding_error / self.compute_error(loss)


class _AbsoluteLoss(Loss):
    """The square of the mean absolute error, which has the same units as the squared loss.

    `residual_formula` takes residuals divided by the current error. On that scale its curvature is
    similar to that of the squared loss.
    """

    is_surrogate = True

    def compute_row_losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(outputs - targets).mean(axis=1))

    def transform_mean(self, mean: float) -> float:
        return mean * mean

    def compute_residual_scale(self, loss: float) -> float:
        return self.compute_error(max(loss, self.noise_floor))


class _PinballLoss(_AbsoluteLoss):
    """The square of the mean pinball loss. Training uses the absolute loss with a tilt."""

    quantile: float

    def compute_row_losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        residuals = outputs - targets
        return np.asarray((np.abs(residuals) / 2 + (0.5 - self.quantile) * residuals).mean(axis=1))

    def compute_residual_scale(self, loss: float) -> float:
        """Return the scale at which, under normal noise, the curvature is the absolute loss's."""
        density = NormalDist().pdf(NormalDist().inv_cdf(self.quantile))
        factor = min(1 / (np.pi * density**2), _MAX_PINBALL_SCALE_FACTOR)
        return factor * super().compute_residual_scale(loss)


class _MaxErrorLoss(_AbsoluteLoss):
    is_mean_based = False
    # At a very small scale the formula is quadratic, which is best for finding structure. Larger
    # scales then weight only the large residuals, and finally only the largest.
    scale_schedule = (0.001, 0.55, 0.9)

    def compute_loss(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
        return self.transform_mean(float(np.abs(outputs - targets).max()))


def _compute_huber_loss(residual: Value, algebra: Algebra) -> Value:
    """Return a Huber loss: slope 2, and quadratic where `residual` is within 0.05 of zero."""
    magnitude = algebra.where_greater(residual, 0.0, residual, residual * -1.0)
    return algebra.where_greater(
        magnitude, 0.05, magnitude * 2.0 + -0.05, residual * residual * 20.0
    )


def _compute_high_power_loss(residual: Value, algebra: Algebra) -> Value:
    """Return a loss that grows as `residual` to the 32nd power up to 1, then quadratically.

    The high power makes the largest residuals dominate the gradient.
    """
    square = residual * residual
    clipped_square = algebra.where_greater(square, 1.0, 1.0, square)
    power = clipped_square
    for _ in range(4):
        power = power * power
    return square * 0.002 + power * 0.125 + (square + clipped_square * -1.0) * 2.0


class _LogLoss(Loss):
    link: _LogitLink
    noise_floor = 1e-5

    def compute_row_losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        log_normalizer = np.logaddexp.reduce(self.link.pad_logits(outputs), axis=1)
        return np.asarray(log_normalizer - (outputs * targets).sum(axis=1))

    def compute_keras_loss(self, keras: Any, outputs: Any, targets: Any, scale: Any = 1.0) -> Any:
        function_name = (
            "binary_crossentropy" if self.link.reference_class_count else "categorical_crossentropy"
        )
        return getattr(keras.losses, function_name)(targets, outputs, from_logits=True)

    def compute_l2_penalty(self, noise_variance: float, targets: np.ndarray) -> float:
        return 0.1 / len(targets)  # Label noise does not depend on the quality of the fit.

    def compute_relative_resolution(
        self, loss: float, outputs: np.ndarray, rounding_error: float
    ) -> float:
        """Return the float32 rounding error of the largest logit in `outputs`, divided by `loss`.

        The log loss is a difference of logits, so this error dominates. `rounding_error` is unused.
        """
        return float(1e-7 * np.abs(outputs).max() / loss)


class _PoissonLoss(Loss):
    """The Poisson deviance, for targets that are divided by their mean."""

    noise_floor = 1e-5

    def compute_row_losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.asarray(_compute_deviance(outputs, targets, np).mean(axis=1))

    def compute_keras_loss(self, keras: Any, outputs: Any, targets: Any, scale: Any = 1.0) -> Any:
        return keras.ops.mean(_compute_deviance(outputs, targets, keras.ops), axis=-1)

    def compute_l2_penalty(self, noise_variance: float, targets: np.ndarray) -> float:
        return 2.0 * min(noise_variance, 10.0) / targets.size  # Rare events have a high deviance.

    def compute_relative_resolution(
        self, loss: float, outputs: np.ndarray, rounding_error: float
    ) -> float:
        return float(rounding_error / loss**0.5 + 1e-7 / loss)


def _compute_deviance(log_rates: Any, targets: Any, ops: Any) -> Any:
    log_ratios = ops.log(ops.maximum(targets, 1e-30)) - log_rates
    return 2 * (targets * (log_ratios - 1) + ops.exp(log_rates))


class _MmdLoss(Loss):
    """The maximum mean discrepancy between two samples (Gretton et al. 2012)."""

    noise_floor = 1e-5

    def compute_row_losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return shape (rows,) values whose mean is the squared MMD of `outputs` and `targets`.

        Their variance estimates the sampling variance that is due to `targets`.
        """
        block_count = -(-len(targets) // 1000)  # Blocks of 1,000 rows keep the cost linear.
        output_blocks = np.array_split(outputs, block_count)
        target_blocks = np.array_split(targets, block_count)
        row_losses = []
        for generated_rows, real_rows in zip(output_blocks, target_blocks, strict=True):
            cross_kernel = _compute_kernel_matrix(real_rows, generated_rows)
            real_kernel = _compute_kernel_matrix(real_rows, real_rows)
            generated_kernel = _compute_kernel_matrix(generated_rows, generated_rows)
            witness = real_kernel.mean(axis=1) - cross_kernel.mean(axis=1)
            squared_mmd = witness.mean() + generated_kernel.mean() - cross_kernel.mean()
            row_losses.append(squared_mmd + 2 * (witness - witness.mean()))
        return np.concatenate(row_losses, dtype=float)


def _compute_kernel_matrix(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the mean of three Cauchy kernels for each pair of rows, shape (len(x), len(y))."""
    from scipy.spatial.distance import cdist  # SciPy is slow to import.

    squared_distances = cdist(x, y, "sqeuclidean").astype(np.float32) / x.shape[1]
    # In standard deviations, these resolve fine detail, modes and the overall distribution.
    bandwidths = (0.05, 0.2, 0.8)
    kernel_sum = sum(1 / (1 + squared_distances / bandwidth**2) for bandwidth in bandwidths)
    return np.asarray(kernel_sum / len(bandwidths))


SQUARED_LOSS = Loss("squared", "RMSE", 2)
LOGISTIC_LOSS = _LogLoss("logistic", "log loss", 1, task="classification", link=LOGIT_LINK)
SOFTMAX_LOSS = _LogLoss(
    "softmax", "log loss", 1, task="classification", link=MULTINOMIAL_LOGIT_LINK
)
MMD_LOSS = _MmdLoss("distance", "sample distance", 2, task="generation")
ABSOLUTE_LOSS = _AbsoluteLoss("mae", "MAE", 2, _compute_huber_loss, quantile=0.5)
MAX_ERROR_LOSS = _MaxErrorLoss("max", "maximum absolute error", 2, _compute_high_power_loss)
POISSON_LOSS = _PoissonLoss("poisson", "Poisson deviance", 1, link=LOG_LINK)
LOSSES = {
    loss.name: loss
    for loss in (
        *(SQUARED_LOSS, LOGISTIC_LOSS, SOFTMAX_LOSS, MMD_LOSS),
        *(ABSOLUTE_LOSS, MAX_ERROR_LOSS, POISSON_LOSS),
    )
}


@cache
def get_quantile_loss(quantile: float) -> Loss:
    if not 0 < quantile < 1:
        raise ValueError(f"a quantile must be between 0 and 1, not {quantile}")
    name, error_name = f"{_QUANTILE_PREFIX}{quantile!r}", f"pinball loss at {quantile:g}"
    return _PinballLoss(name, error_name, 2, _compute_huber_loss, quantile=quantile)


def get_loss(name: str) -> Loss:
    if name.startswith(_QUANTILE_PREFIX):
        return get_quantile_loss(float(name.removeprefix(_QUANTILE_PREFIX)))
    return LOSSES[name]


def get_default_loss(class_count: int, is_generative: bool = False) -> Loss:
    """Return MMD_LOSS if `is_generative`, else the loss for `class_count` (0 is regression)."""
    if is_generative:
        return MMD_LOSS
    if class_count == 0:
        return SQUARED_LOSS
    return LOGISTIC_LOSS if class_count == 2 else SOFTMAX_LOSS
