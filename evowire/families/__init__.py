"""The architecture families. Each is one module and one entry of `FAMILIES`."""

from evowire.families.adversarial import AdversarialFamily
from evowire.families.autoencoder import AutoencoderFamily
from evowire.families.convolutional import ConvolutionalFamily
from evowire.families.family import Family
from evowire.families.feedforward import FeedforwardFamily
from evowire.families.message_passing import MessagePassingFamily
from evowire.families.recurrent import RecurrentFamily
from evowire.families.signal import SignalFamily

FAMILIES: dict[str, Family] = {
    family_class.name: family_class()
    for family_class in (
        FeedforwardFamily,
        SignalFamily,
        ConvolutionalFamily,
        RecurrentFamily,
        AutoencoderFamily,
        MessagePassingFamily,
        AdversarialFamily,
    )
}
