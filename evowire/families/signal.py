"""Feedforward networks on window features, such as means, deviations, slopes and correlations."""

from collections.abc import Sequence

from evowire.data.dataset import Dataset
from evowire.data.schema import Schema
from evowire.errors import InputError
from evowire.families.feedforward import FeedforwardFamily
from evowire.network.base import Network
from evowire.settings import Settings


class SignalFamily(FeedforwardFamily):
    name = "signal"
    layouts = ("sequence", "window")
    input_description = "sequences, or a table with --window or --segment"
    supports_warm_start = False
    uses_window_features = True

    def is_default_for(self, schema: Schema) -> bool:
        return schema.has_window_features

    def resolve_settings(
        self,
        settings: Settings,
        dataset: Dataset,
        initial_networks: Sequence[Network],
        has_keras_callbacks: bool,
    ) -> Settings:
        if settings.start:
            raise InputError("The signal family cannot be run with --start.")
        return super().resolve_settings(settings, dataset, initial_networks, has_keras_callbacks)
