"""The built-in components, registered through the same hooks and entry point as any other plugin's."""

from rslossbench.hookspecs import Register, hookimpl
from rslossbench.models.segmentation.smp import ARCHITECTURES, SmpArchitecture


@hookimpl
def register_losses(register: Register) -> None:
    """Register the built-in losses."""
    for name, target, summary in [
        ("ce", "cross_entropy:CrossEntropy", "Cross-entropy; takes a source's background literally"),
        ("pl", "partial_label:PartialLabel", "Cross-entropy over the annotated classes (Kong et al. 2019)"),
        (
            "ca",
            "partial_label:ClassAsymmetric",
            "pl, and a penalty on unannotated classes (Kong et al. 2019)",
        ),
        ("marginal", "marginal:Marginal", "Negative log probability of the label set (Shi et al. 2021)"),
        ("infill", "infill:Infill", "marginal, Dice and pseudo-labels for the classes that a source omits"),
        ("focal", "marginal:Focal", "marginal, with less weight on easy pixels (Lin et al. 2017)"),
        (
            "bce",
            "cross_entropy:MaskedBinary",
            "Binary cross-entropy for each class, masked where the label is ambiguous",
        ),
        ("dice", "overlap:Dice", "Soft Dice for each class, masked where the label is ambiguous"),
        ("tversky", "overlap:Tversky", "dice, with weights for false positives and negatives (Salehi et al. 2017)"),
        ("lovasz", "lovasz:Lovasz", "A convex surrogate of IoU, masked as dice is (Berman et al. 2018)"),
        ("leaf-dice", "overlap:LeafDice", "Dice for each sample, on exactly labelled classes (Fidon et al. 2021)"),
        ("exclusion", "overlap:Exclusion", "A penalty on the classes that a label excludes (Shi et al. 2021)"),
    ]:
        register(name, f"rslossbench.losses.{target}", summary=summary)


@hookimpl
def register_models(register: Register) -> None:
    """Register the built-in models."""
    libraries = ("segmentation-models-pytorch", "timm")
    for name, title in ARCHITECTURES.items():
        register(name, SmpArchitecture(name), summary=f"{title}, on a timm encoder", libraries=libraries)
    summary = "A small U-Net on a timm encoder's first stages: the model of --preset fast for full labels"
    register("light-unet", "rslossbench.models.segmentation.light_unet:LightUnet", summary=summary, libraries=libraries)
    for name, target, summary in [
        ("frozen-vit", "FrozenVit", "A small decoder on a frozen DINOv2: the default for partial labels"),
        ("light-frozen-vit", "LightFrozenVit", "A coarser frozen-vit: the model of --preset fast for partial labels"),
    ]:
        register(name, f"rslossbench.models.frozen.vit:{target}", summary=summary, libraries=("timm",))
    summary = "Ronneberger's U-Net, from scratch, as in Kong et al. 2019"
    register("unet-unpadded", "rslossbench.models.segmentation.unpadded_unet:UnpaddedUnet", summary=summary)
    for name, target, summary in [
        (
            "profile-net",
            "patch.profile_net:ProfileNet",
            "Multi-scale features and an MLP, for hyperspectral and LiDAR scenes with few labels",
        ),
        (
            "texture-net",
            "patch.texture_net:TextureNet",
            "A small, strongly augmented CNN, for hyperspectral and LiDAR scenes with few labels",
        ),
        ("cocnn", "patch.cocnn:CoupledCnn", "Coupled CNNs for hyperspectral and LiDAR patches (Hang et al. 2020)"),
        (
            "cascaded-attention",
            "patch.cascaded_attention:CascadedAttention",
            "Cascaded attention CNN (Zhang et al. 2022)",
        ),
        ("elm", "estimators.elm:Elm", "Extreme learning machine on pixels, tuned by cross-validation"),
        (
            "nearest-label",
            "estimators.nearest_label:NearestLabel",
            "A baseline: copies the nearest training pixel's label",
        ),
    ]:
        register(name, f"rslossbench.models.{target}", summary=summary)
    summary = "RBF support vector machine on pixels, tuned by cross-validation"
    register("svm", "rslossbench.models.estimators.svm:Svm", summary=summary, libraries=("scikit-learn",))


@hookimpl
def register_augmentations(register: Register) -> None:
    """Register the built-in augmentations."""
    for name, target, summary in [
        ("none", "geometric:Identity", "No augmentation"),
        ("flips", "geometric:Flips", "Flips and 90-degree rotations"),
        ("scale", "geometric:Scale", "Magnification by a log-uniform factor"),
        ("rotation", "geometric:Rotation", "Rotation by any angle"),
        ("color", "color:Color", "Brightness, contrast, saturation and band offsets, for any number of bands"),
        ("cutmix", "mixing:CutMix", "Region mixing across crops and sources; each pixel keeps its label set"),
    ]:
        register(name, f"rslossbench.augmentations.{target}", summary=summary)


@hookimpl
def register_datasets(register: Register) -> None:
    """Register the built-in datasets."""
    for name, target, summary in [
        ("toytown", "toytown:toytown", "Synthetic town: one source labels buildings, another roads"),
        ("toytown-full", "toytown:toytown_full", "The same synthetic town, fully labelled"),
        ("dubai", "dubai:dubai", "Satellite imagery of Dubai: buildings and roads"),
        ("dubai-5", "dubai:dubai_five_classes", "dubai with vegetation and water too"),
        ("duke", "duke:duke", "Buildings and roads in US cities, as in Kong et al. 2019"),
        ("inria", "inria:inria", "Inria Aerial Image Labeling: buildings"),
        ("spacenet-buildings", "spacenet:spacenet_buildings", "SpaceNet 2: buildings"),
        ("spacenet-roads", "spacenet:spacenet_roads", "SpaceNet 3 and 5: roads"),
        ("loveda", "loveda:loveda", "LoveDA: land cover, with buildings and roads"),
        ("landcoverai", "landcoverai:landcoverai", "LandCover.ai: buildings, woodland, water and roads"),
        ("landcoverai100", "landcoverai:landcoverai100", "100 tiles of LandCover.ai"),
        ("potsdam", "isprs:potsdam", "ISPRS Potsdam: six urban classes"),
        ("vaihingen", "isprs:vaihingen", "ISPRS Vaihingen: six urban classes"),
        ("deepglobe", "deepglobe:deepglobe", "DeepGlobe land cover: six classes"),
        ("trento", "trento:trento", "Hyperspectral and LiDAR scene near Trento: six classes"),
        ("houston2013", "houston:houston", "Hyperspectral and LiDAR scene of Houston: 15 classes"),
        ("houston2013-pixels", "houston:houston_pixels", "Houston's 2,832 training pixels, without their surroundings"),
        ("indian-pines", "indian_pines:indian_pines", "Hyperspectral scene of farmland: 16 classes"),
    ]:
        register(name, f"rslossbench.datasets.{target}", summary=summary)


@hookimpl
def register_metrics(register: Register) -> None:
    """Register the built-in metrics that a run computes only on request."""
    summary = "IoU by class within a distance of the contours (Cheng et al. 2021)"
    register("boundary-iou", "rslossbench.evaluation.boundary:BoundaryIoU", summary=summary)


@hookimpl
def register_executors(register: Register) -> None:
    """Register the built-in executors."""
    for name, target, summary in [
        ("local", "local:LocalExecutor", "This machine: a worker for each GPU, or --jobs N"),
        ("dask", "dask:DaskExecutor", "A Dask scheduler, or a local Dask cluster"),
        ("slurm", "slurm:SlurmExecutor", "Slurm job arrays, through submitit"),
    ]:
        register(name, f"rslossbench.executors.{target}", summary=summary)
