"""The architectures of segmentation-models-pytorch.

Listing plugins imports this module, so torch, smp and timm are imported only when a network is built.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any

from rslossbench.errors import Unsuitable, UserError, format_error

if TYPE_CHECKING:
    from torch import nn

# DPT's decoder needs a power of 2. timm resamples a patch embedding of another size, such as DINOv2's 14.
_DPT_PATCH_SIZE = 16

ARCHITECTURES = {
    "unet": "U-Net",
    "unetplusplus": "UNet++",
    "manet": "MA-Net",
    "linknet": "LinkNet",
    "fpn": "Feature pyramid network",
    "pspnet": "PSPNet",
    "deeplabv3": "DeepLabV3",
    "deeplabv3plus": "DeepLabV3+",
    "pan": "Pyramid attention network",
    "upernet": "UPerNet",
    "segformer": "SegFormer's decoder",
    "dpt": "Dense prediction transformer's decoder",
}


class SmpArchitecture:
    """An architecture of segmentation-models-pytorch, for any number of bands.

    --encoder takes a name of timm or smp, and --weights selects the encoder's initial weights. The options are smp's.
    """

    # `__call__` sets the first four. With either of the last two, the output would not be a tensor of logits.
    excluded_options = ("encoder_name", "encoder_weights", "in_channels", "classes", "activation", "aux_params")

    def __init__(self, name: str) -> None:
        self.name = name

    def get_options_source(self) -> Callable[..., Any]:
        """Return the callable whose signature the registry reads the options from."""
        import segmentation_models_pytorch as smp

        # The signature of the class is that of its __new__. Binding removes `self` from the parameters.
        return MethodType(smp.MODEL_ARCHITECTURES_MAPPING[self.name].__init__, self)

    def __call__(
        self, bands: int, classes: int, *, encoder: str, weights: str, crop: int, **options: Any
    ) -> "nn.Module":
        """Build the network.

        Args:
            bands: The number of input channels.
            classes: The number of output channels.
            encoder: The name of a timm model, or of one of smp's own encoders.
            weights: `"none"`, `"imagenet"`, or the path of a checkpoint.
            crop: The input size in pixels. The network pads it if the architecture needs a multiple of its stride.
            **options: Further arguments of smp's constructor.

        Returns:
            A module that maps [N, bands, H, W] images to [N, classes, H, W] logits.

        Raises:
            UserError: If the encoder is unknown or its weights cannot be loaded.
            Unsuitable: If smp rejects the combination of architecture, encoder and options.
        """
        from rslossbench.models.segmentation.encoder_names import get_encoder_arguments
        from rslossbench.models.segmentation.encoders import pad_inputs
        from rslossbench.models.segmentation.subpixel import use_subpixel_blocks

        create_network = partial(self._create_network, bands, classes, encoder, weights, options)
        try:
            network = create_network(crop)
            padding = -crop % self._get_size_divisor(network)
            if padding and get_encoder_arguments(encoder, crop):  # the encoder is built for one input size
                network = create_network(crop + padding)
        except UserError:
            raise
        except (AssertionError, TypeError, ValueError) as error:  # how smp and timm reject a combination
            raise Unsuitable(
                f"segmentation-models-pytorch cannot build {self.name} on the encoder {encoder!r} "
                f"({format_error(error)}). Change --encoder, --model or the model's options."
            ) from error
        pad_inputs(network, padding)
        return use_subpixel_blocks(network)

    def _create_network(
        self, bands: int, classes: int, encoder: str, weights: str, options: dict[str, Any], crop: int
    ) -> Any:
        import segmentation_models_pytorch as smp

        from rslossbench.models.segmentation.encoder_names import get_encoder_arguments, get_patch_size, is_smp_encoder
        from rslossbench.models.segmentation.encoder_weights import build_with_weights
        from rslossbench.models.segmentation.encoders import get_encoder_factory, register_encoder

        arguments = get_encoder_arguments(encoder, crop) | options
        if self.name == "dpt":  # it has its own adapter for timm's transformers
            if is_smp_encoder(encoder):
                raise ValueError("it needs one of timm's encoders")
            if (get_patch_size(encoder) or 1).bit_count() > 1:
                arguments["patch_size"] = _DPT_PATCH_SIZE
        elif factory := get_encoder_factory(encoder, weights, bands, crop):
            with register_encoder(factory) as name:
                return smp.create_model(self.name, name, encoder_weights=None, classes=classes, **options)
        build_network = partial(
            smp.create_model, self.name, f"tu-{encoder}", in_channels=bands, classes=classes, **arguments
        )
        return build_with_weights(build_network, encoder, weights, bands)

    def _get_size_divisor(self, network: Any) -> int:
        """Return the number by which the input size of smp's `network` must be divisible."""
        stride: int = network.encoder.output_stride if network.requires_divisible_input_shape else 1
        # DPT's decoder resamples the features to strides 4, 8, 16 and so on.
        return max(stride, 2 ** (len(network.encoder.out_channels) + 1)) if self.name == "dpt" else stride
