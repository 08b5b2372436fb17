"""The built-in detectors, which `settings.MODELS` names: SFDT, Meso-4, and any of timm's networks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ffkit.core.errors import InputError
from sfdt_model.nn import SFDT, SIZES, Meso4
from sfdt_model.settings import TIMM_PREFIX, ModelSpec

from .detector import IMAGENET_MEAN, IMAGENET_STD
from .pretrained import create_timm_network, get_init_path, load_imagenet_backbone


def build_sfdt(spec: ModelSpec, init: str) -> SFDT:
    if (spec.name, spec.backbone, spec.stem) != ("sfdt-tiny", "mvit_r", "single"):
        _reject_weights(spec, init)
    improved, deep_stem = spec.backbone == "mvit_r", spec.stem == "deep"
    model = SFDT(
        replace(SIZES[spec.name], improved=improved, deep_stem=deep_stem, asff=spec.asff, fecam=spec.fecam)
    )
    if init not in ("auto", "random"):
        load_imagenet_backbone(model.backbone, init)
    return _set_feature_layer(model, "head")


def build_meso4(spec: ModelSpec, init: str) -> Meso4:
    _reject_weights(spec, init)
    return _set_feature_layer(Meso4(), "head.3")


def _set_feature_layer[Network: nn.Module](network: Network, layer_name: str) -> Network:
    vars(network)["feature_layer"] = layer_name
    return network


def _reject_weights(spec: ModelSpec, init: str) -> None:
    if init not in ("auto", "random"):
        raise InputError(
            f"There are no pretrained weights for {spec}: they fit only sfdt-tiny with the mvit_r backbone "
            'and the single stem. Use `model="sfdt-tiny"`, or omit `init`.'
        )


class TimmModel(nn.Module):
    """Converts ImageNet's normalisation to the network's, so that `to_input`'s defaults suit every built-in."""

    gain: Tensor
    offset: Tensor

    def __init__(self, network: Any):
        super().__init__()
        self.network = network
        config = network.pretrained_cfg
        self.input_size = config["input_size"][-1]
        classifier = network.get_classifier()
        classifier = (
            classifier[0] if isinstance(classifier, tuple) else classifier
        )  # distilled networks have two
        self.feature_layer = next((name for name, layer in self.named_modules() if layer is classifier), None)
        statistics = [IMAGENET_MEAN, IMAGENET_STD, config["mean"], config["std"]]
        mean, std, network_mean, network_std = torch.tensor(statistics)[..., None, None]
        self.register_buffer("gain", std / network_std)
        self.register_buffer("offset", (mean - network_mean) / network_std)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images * self.gain + self.offset)


def build_xception(spec: ModelSpec, init: str) -> TimmModel:
    return build_timm(ModelSpec(name=f"{TIMM_PREFIX}legacy_xception"), init)


def build_timm(spec: ModelSpec, init: str) -> TimmModel:
    name = spec.name.removeprefix(TIMM_PREFIX)
    return TimmModel(
        create_timm_network(name, pretrained=init != "random", file=get_init_path(init), num_classes=2)
    )
