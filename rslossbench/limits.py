"""Limits above which input is rejected. docs/guide/running.md lists them."""

MAX_CLASSES = 254  # class maps are bytes, and 255 means "no prediction"
MAX_LABELS = 255  # distinct labels of one source; label codes are bytes, and 0 means "unlabelled"
MAX_MASK_KEYS = 1024
MAX_BANDS = 4096
MAX_IMAGE_SIZE = 2**20
MAX_PIXELS = 2**35
MAX_IN_MEMORY_ARRAY_BYTES = 2**34  # of an array in a format that cannot be read in parts
MAX_RANDOM_SPLIT_PIXELS = 2**28  # of a scene whose pixels --split divides, in memory
MAX_SAMPLED_PIXELS = 20_000  # for svm and elm; a kernel matrix grows with the square
MAX_NEIGHBORHOOD = 255
MAX_SMOOTHING_RADIUS = 64
MAX_TORCHGEO_SAMPLES = 100_000  # of one split of --dataset torchgeo:NAME
MAX_RUNS = 10_000
MAX_JOBS = 1024
MAX_CROP = 4096
MAX_BATCH_SIZE = 2**20
MAX_BATCH_PIXELS = 2**28
MAX_STEPS = 100_000_000
MAX_SEED = 2**32 - 1
