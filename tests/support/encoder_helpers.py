"""Small timm encoders for the families of which timm has no test model."""

from functools import cache

import timm
from timm.models import eva, swin_transformer, vgg, vision_transformer


def narrowvgg(pretrained=False, **options):
    return vgg._create_vgg("narrowvgg", pretrained, mlp_ratio=0.01, **options)


def narrowswin(pretrained=False, **options):
    size = {"patch_size": 4, "window_size": 4, "embed_dim": 16, "depths": (2, 1, 1, 1), "num_heads": (1, 2, 2, 2)}
    return swin_transformer._create_swin_transformer("narrowswin", pretrained, **size, **options)


def narrowdinov2(pretrained=False, **options):
    size = {"patch_size": 14, "embed_dim": 16, "depth": 4, "num_heads": 2, "init_values": 1.0}
    return vision_transformer._create_vision_transformer("narrowdinov2", pretrained, **(size | options))


def narrowdinov3(pretrained=False, **options):
    return eva.vit_small_patch16_dinov3(pretrained, **({"embed_dim": 16, "depth": 4, "num_heads": 2} | options))


@cache
def register_small_encoders():
    """Register these encoders with timm, in this process only."""
    vgg.cfgs["narrowvgg"] = [8, "M", 8, "M", 16, "M", 16, "M", 16, "M"]
    for factory, module, template in (
        (narrowvgg, vgg, "vgg11"),
        (narrowswin, swin_transformer, "swin_tiny_patch4_window7_224"),
        (narrowdinov2, vision_transformer, "vit_small_patch14_dinov2"),
        (narrowdinov3, eva, "vit_small_patch16_dinov3"),
    ):
        factory.__module__ = module.__name__  # timm looks up the default configuration in the factory's module
        module.default_cfgs[factory.__name__] = module.default_cfgs[template]
        timm.models.register_model(factory)
